#!/usr/bin/env bash
# From the checkout, with its environment active: sbatch train/accelerate/slurm.sh RECIPE [--key.path=value ...]
# A job that is requeued, or submitted again, goes on where the last one stopped.
#SBATCH --job-name=detox-lm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail

FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export FIRST_NODE

# The single quotes leave each node to fill in its own number.
srun bash -c 'exec accelerate launch --config_file train/accelerate/nodes.yaml \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$FIRST_NODE" --main_process_port "${PORT:-29500}" \
    train/run.py "$@" --resume' node "$@"
