#!/bin/bash
#SBATCH --nodes=1 --time=15 --exclusive
SCRIPT=$0
[[ $0 != */slurm_script ]] || SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

# ===== BEGIN CONFIG =====
NUM_NODES=1
GPUS_PER_NODE=0
STEPS_PER_RUN=20
MAX_STEPS=20
NUM_RUNS=$(((MAX_STEPS + STEPS_PER_RUN - 1) / STEPS_PER_RUN))
NUM_MINUTES=15
# ===== END CONFIG =====

exit_if_max_steps_reached
train "$@"
check_metrics \
    'max(data["train/token_mult_prob_error"]) < 1.01' \
    'mean(data["train/reward"], -5) - mean(data["train/reward"], 1, 4) > 0.15' \
    'data["validation/reward"]["20"] > 0.35'
