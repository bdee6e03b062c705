#!/bin/bash
#SBATCH --nodes=1 --time=45 --exclusive
# This script has never run. It is too short for a trend, and checks that answers are paid for and give gradients.
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=5
train_and_check_metrics \
    'max(data["train/token_mult_prob_error"]) < 1.01' \
    'max(data["train/reward"]) > 0.05' \
    'max(data["train/grad_norm"]) > 0.1'
