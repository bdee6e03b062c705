#!/bin/bash
#SBATCH --nodes=2 --gpus-per-node=8 --time=240 --exclusive
# This script has never run: its limits and its time are estimates.
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=30
train_and_check_metrics \
    'mean(data["train/gen_kl_error"]) < 0.01' \
    'median(data["train/token_mult_prob_error"]) < 1.1' \
    'mean(data["train/reward"], -10) > mean(data["train/reward"], 1, 11)'
