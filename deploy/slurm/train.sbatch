#!/bin/bash
# Trains on through the loss of any node but the first, where this script and the controller run.
#
#   sbatch deploy/slurm/train.sbatch train.py ARGS
#
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --signal=TERM@60
set -euo pipefail

workers=${WORKERS_PER_NODE:-8}
export ELASTIC_COMM_CONTROLLER=$SLURMD_NODENAME:7450
# Not by the job's id: checkpoints belong to a name, and a new submission must resume them.
export ELASTIC_COMM_JOB=${ELASTIC_COMM_JOB:-$SLURM_JOB_NAME}
export ELASTIC_COMM_CONNECT_TIMEOUT=60
ELASTIC_COMM_TOKEN=$(elastic-comm token --new)
export ELASTIC_COMM_TOKEN

elastic-comm controller --listen 0.0.0.0:7450 &
trap 'kill $!' EXIT
until elastic-comm status &>/dev/null; do
  kill -0 $!
  sleep 0.5
done

srun --no-kill --kill-on-bad-exit=0 --wait=0 \
  elastic-comm run -n "$workers" --size $((workers * SLURM_JOB_NUM_NODES)) --min-size "$workers" "$@"
