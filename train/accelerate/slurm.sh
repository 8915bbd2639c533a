#!/usr/bin/env bash
# From the checkout, with its environment active: sbatch train/accelerate/slurm.sh RECIPE [--key.path=value ...]
# Each GPU needs a row of the batch, so on these 16 the recipe needs an optim.batch of at least 16.
# Shortly before its time limit, the job saves and requeues itself. It then goes on where it stopped.
#SBATCH --job-name=detox-lm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
set -euo pipefail

FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export FIRST_NODE

# Slurm itself requeues only a job that was preempted, or whose node failed.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"; wait || true; scontrol requeue "$SLURM_JOB_ID"; exit' USR1

# The single quotes leave each node to fill in its own number.
srun bash -c 'exec accelerate launch --config_file train/accelerate/nodes.yaml \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$FIRST_NODE" --main_process_port "${PORT:-29500}" \
    train/run.py "$@" --resume' node "$@" &
wait $!
