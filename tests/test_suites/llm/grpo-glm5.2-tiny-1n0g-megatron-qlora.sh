#!/bin/bash
#SBATCH --nodes=1 --time=30 --exclusive
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=100
train_and_check_metrics \
    'max(data["train/token_mult_prob_error"]) < 1.01' \
    'mean(data["train/reward"], -10) > 0.8' \
    'data["validation/reward"]["100"] > 0.8'
