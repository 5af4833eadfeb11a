#!/bin/bash
# A sweep in eight shards of one GPU each:   sbatch examples/sweep.sbatch DATA OUTPUT [OPTION...]
# Each shard writes the report with all that has finished, so the last one leaves the whole report.
# Submit it again after a failure: finished runs are skipped.
#SBATCH --job-name=cross-learning-sweep
#SBATCH --array=0-7
#SBATCH --ntasks=1
#SBATCH --gpus=1
#SBATCH --cpus-per-task=4
#SBATCH --time=02:00:00
# Two minutes before the limit the current run saves itself and the shard goes back into the queue.
#SBATCH --signal=SIGUSR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu
data=$1
output=$2 # on a disk that all nodes share

# The first shard to start trains both extremes and derives the grid of epsilon, while the others wait.
# To resubmit only some shards, replace the count below by the original one.
srun cross-learning sweep --config scratch \
    --data.root "$data" --data.cache_dir "$output/cache" \
    --seeds 5 --output "$output" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" "${@:3}"
