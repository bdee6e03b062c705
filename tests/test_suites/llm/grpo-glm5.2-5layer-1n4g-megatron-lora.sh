#!/bin/bash
#SBATCH --nodes=1 --gpus-per-node=4 --time=60 --exclusive
# This script has never run: its limits and its time are estimates.
SCRIPT=$0
[[ $0 != */slurm_script ]] || SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

# ===== BEGIN CONFIG =====
NUM_NODES=1
GPUS_PER_NODE=4
STEPS_PER_RUN=5
MAX_STEPS=5
NUM_RUNS=$(((MAX_STEPS + STEPS_PER_RUN - 1) / STEPS_PER_RUN))
NUM_MINUTES=60
# ===== END CONFIG =====

exit_if_max_steps_reached
train "$@"
check_metrics \
    'mean(data["train/gen_kl_error"]) < 0.01' \
    'max(data["train/grad_norm"]) > 0' \
    'mean(data["train/router_replay/rerouted_share"]) < 0.5'
