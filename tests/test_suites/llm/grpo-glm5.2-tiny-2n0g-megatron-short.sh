#!/bin/bash
#SBATCH --nodes=2 --time=20 --exclusive
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=12
train_and_check_metrics \
    'max(data["train/token_mult_prob_error"]) < 1.01' \
    'mean(data["train/reward"], -3) - mean(data["train/reward"], 1, 4) > 0.1' \
    'data["validation/reward"]["12"] > 0.25'
