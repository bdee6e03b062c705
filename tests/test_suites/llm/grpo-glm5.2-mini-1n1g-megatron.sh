#!/bin/bash
#SBATCH --nodes=1 --gpus-per-node=1 --time=20 --exclusive
# This script has passed on one H200, with a mean gen_kl_error of 0.0026.
# The reward is synthetic, so nothing is to converge.
SCRIPT=$0
[[ $0 != */slurm_script ]] || SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

# ===== BEGIN CONFIG =====
NUM_NODES=1
GPUS_PER_NODE=1
STEPS_PER_RUN=10
MAX_STEPS=10
NUM_RUNS=$(((MAX_STEPS + STEPS_PER_RUN - 1) / STEPS_PER_RUN))
NUM_MINUTES=20
# ===== END CONFIG =====

exit_if_max_steps_reached
train "$@"
check_metrics \
    'mean(data["train/gen_kl_error"]) < 0.01' \
    'min(data["train/mean_prompt_length"]) > 4096' \
    'max(data["train/grad_norm"]) > 0'
