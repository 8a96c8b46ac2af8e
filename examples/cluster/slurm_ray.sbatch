#!/usr/bin/env bash
# One Ray cluster over a Slurm allocation. Submit it from this folder, on a file system that the nodes share.
#
#   sbatch slurm_ray.sbatch gemm --shapes shapes.csv --time 3h50m
#
#SBATCH --nodes=4
#SBATCH --exclusive
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@60
set -euo pipefail

export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=$PWD/ray-token-$SLURM_JOB_ID
head=$(hostname)

srun --nodes=1 --ntasks=1 --nodelist="$head" ./start_node.sh "$RAY_AUTH_TOKEN_PATH" &
for _ in {1..120}; do
  (: <"/dev/tcp/$head/6379") 2>/dev/null && break
  sleep 1
done
others=$((SLURM_JOB_NUM_NODES - 1))
srun --nodes=$others --ntasks=$others --exclude="$head" ./start_node.sh "$RAY_AUTH_TOKEN_PATH" "$head:6379" &

# Nodes that come up later join the run. `exec`, so that Slurm's SIGTERM reaches warptune, which saves.
exec warptune tune "$@" --address "$head:6379"
