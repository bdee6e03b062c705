#!/bin/bash
#SBATCH --nodes=1 --time=30 --exclusive
# This script has never run. Its limits are set below what its recipe reached on 2 CPU cores (docs/performance.md).
SCRIPT=$0
[[ $0 != */slurm_script ]] || SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

# ===== BEGIN CONFIG =====
NUM_NODES=1
GPUS_PER_NODE=0
STEPS_PER_RUN=100
MAX_STEPS=100
NUM_RUNS=$(((MAX_STEPS + STEPS_PER_RUN - 1) / STEPS_PER_RUN))
NUM_MINUTES=30
# ===== END CONFIG =====

exit_if_max_steps_reached
train "$@"
check_metrics \
    'max(data["train/token_mult_prob_error"]) < 1.01' \
    'mean(data["train/reward"], -10) > 0.85' \
    'data["validation/reward"]["100"] > 0.9'
