#!/bin/bash
#SBATCH --nodes=1 --time=45 --exclusive
# This script has never run. Its limits are set below what its recipe reached on 2 CPU cores (docs/performance.md).
SCRIPT=$0
[[ $0 != */slurm_script ]] || SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

# ===== BEGIN CONFIG =====
NUM_NODES=1
GPUS_PER_NODE=0
STEPS_PER_RUN=10
MAX_STEPS=10
NUM_RUNS=$(((MAX_STEPS + STEPS_PER_RUN - 1) / STEPS_PER_RUN))
NUM_MINUTES=45
# ===== END CONFIG =====

exit_if_max_steps_reached
train "$@"
check_metrics \
    'max(data["train/token_mult_prob_error"]) < 1.01' \
    'mean(data["train/reward"], -3) - mean(data["train/reward"], 1, 4) > 0.15' \
    'data["validation/accuracy"]["10"] - data["validation/accuracy"]["0"] > 0.25'
