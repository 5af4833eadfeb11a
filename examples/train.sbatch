#!/bin/bash
# Office-Home on four GPUs, a domain each:   sbatch examples/train.sbatch DATA RUNS [OPTION...]
# For other data, leave out --config.
# Submit it again at any time: it starts, continues, or finds the run finished and exits with 0.
#SBATCH --job-name=cross-learning
#SBATCH --nodes=1
# One task per GPU. Any other number is refused.
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
# Two minutes before the limit the run saves itself and goes back into the queue.
#SBATCH --signal=SIGUSR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu
data=$1
runs=$2 # on a disk that all nodes share

# Under domain_parallel a GPU holds and trains only its own domains' networks, beside the central one. Take ddp for
# more GPUs than domains, when one domain has most of the rows, or when the domains share one network, as with adapters.
# batch_size is over all GPUs, so their number changes the speed and not the steps.
# Nodes with no network need `cross-learning prepare` with the same data and model options first.
# Without --kill-on-bad-exit, the other ranks would wait half an hour for one that has failed.
srun --kill-on-bad-exit=1 cross-learning fit --config office_home \
    --data.root "$data" --data.cache_dir "$runs/cache" \
    --trainer.num_nodes "$SLURM_NNODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" \
    --trainer.strategy domain_parallel \
    --trainer.default_root_dir "$runs" --name main --ckpt_path last "${@:3}"
