#!/usr/bin/env bash
# A job array whose tasks never talk to each other. All may share one db: writers need no locks.
#
#   sbatch slurm_array.sbatch gemm --shapes shapes.csv --budget 200
#   sbatch --array=2,5 slurm_array.sbatch ...              two of its shards again
#   SHARDS=32 sbatch --array=1-32 slurm_array.sbatch ...   another number of shards
#
#SBATCH --array=1-8
#SBATCH --gpus=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@60
#SBATCH --requeue

# Not SLURM_ARRAY_TASK_COUNT, which counts only the tasks that were submitted this time.
exec warptune tune "$@" --shard "$SLURM_ARRAY_TASK_ID/${SHARDS:-8}" --label "slurm job $SLURM_ARRAY_JOB_ID"
