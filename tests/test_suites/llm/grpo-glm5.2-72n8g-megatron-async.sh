#!/bin/bash
#SBATCH --nodes=72 --gpus-per-node=8 --time=240 --exclusive
# This script has never run: its limits and its time are estimates.
SCRIPT=$0
[[ $0 != */slurm_script ]] || SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

# ===== BEGIN CONFIG =====
NUM_NODES=72
GPUS_PER_NODE=8
STEPS_PER_RUN=2
MAX_STEPS=4
NUM_RUNS=$(((MAX_STEPS + STEPS_PER_RUN - 1) / STEPS_PER_RUN))
NUM_MINUTES=240
# ===== END CONFIG =====

exit_if_max_steps_reached
train "$@"
check_metrics \
    'max(data["train/max_trajectory_age"]) <= 1' \
    'mean(data["train/fresh_logprob_error"]) < 0.05' \
    'max(data["train/reward"]) > 0.1'
