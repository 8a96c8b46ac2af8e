#!/usr/bin/env bash
# One Ray cluster over a Slurm allocation. Submit it from this folder, on a file system that the nodes share.
#
#   sbatch slurm_ray.sbatch gemm --shapes shapes.csv --time 3h50m
#
#SBATCH --nodes=4
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@60
set -euo pipefail

export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=$PWD/ray-token-$SLURM_JOB_ID
(umask 077 && python3 -c 'import secrets; print(secrets.token_hex(32))' >"$RAY_AUTH_TOKEN_PATH")
address=$(hostname):6379 # Slurm's own name for this node, below, need not be a host name
others=$((SLURM_JOB_NUM_NODES - 1))

srun --mpi=none --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" ./start_node.sh "$RAY_AUTH_TOKEN_PATH" &
if ((others > 0)); then
  srun --mpi=none --nodes=$others --ntasks=$others --exclude="$SLURMD_NODENAME" ./start_node.sh "$RAY_AUTH_TOKEN_PATH" "$address" &
fi

# The head's port opens before its node can take a driver.
for _ in {1..10}; do
  python3 -c 'import ray, sys; ray.init(address=sys.argv[1])' "$address" 2>/dev/null && break
  sleep 5
done

# Nodes that come up later join the run. `exec`, so that Slurm's SIGTERM reaches warptune, which saves.
exec warptune tune "$@" --address "$address" --label "slurm job $SLURM_JOB_ID"
