#!/bin/bash
#SBATCH --nodes=1 --time=15 --exclusive
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=15
train_and_check_metrics \
    'max(data["train/token_mult_prob_error"]) < 1.01' \
    'mean(data["train/reward"], -5) - mean(data["train/reward"], 1, 4) > 0.15' \
    'data["validation/reward"]["15"] > 0.35' \
    'max(data["train/probs_ratio_max"]) > max(data["train/probs_ratio_clamped_max"])'
