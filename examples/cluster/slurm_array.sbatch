#!/usr/bin/env bash
# A job array whose tasks never talk to each other. All may share one db: writers need no locks.
#
#   sbatch slurm_array.sbatch gemm --shapes shapes.csv --budget 200
#
#SBATCH --array=1-8
#SBATCH --gpus=1
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@60
#SBATCH --requeue

exec warptune tune "$@" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"
