#!/bin/bash
#SBATCH --nodes=8 --gpus-per-node=8 --time=240 --exclusive
# This script has never run: its limits and its time are estimates.
SCRIPT=$0
[[ $0 != */slurm_script ]] || SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

# ===== BEGIN CONFIG =====
NUM_NODES=8
GPUS_PER_NODE=8
STEPS_PER_RUN=30
MAX_STEPS=30
NUM_RUNS=$(((MAX_STEPS + STEPS_PER_RUN - 1) / STEPS_PER_RUN))
NUM_MINUTES=240
# ===== END CONFIG =====

exit_if_max_steps_reached
train "$@"
check_metrics \
    'mean(data["train/gen_kl_error"]) < 0.01' \
    'median(data["train/token_mult_prob_error"]) < 1.1' \
    'mean(data["train/teacher_kl"], -10) < mean(data["train/teacher_kl"], 1, 11)'
