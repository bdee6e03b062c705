#!/bin/bash
#SBATCH --nodes=1 --gpus-per-node=1 --time=15 --exclusive
# This script has never run. Its recipe has, on one GPU, and met these limits (docs/performance.md).
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=40
train_and_check_metrics \
    'max(data["train/token_mult_prob_error"]) < 1.06' \
    'mean(data["train/reward"], -3) - mean(data["train/reward"], 1, 4) > 0.15' \
    'data["validation/accuracy"]["40"] > 0.7'
