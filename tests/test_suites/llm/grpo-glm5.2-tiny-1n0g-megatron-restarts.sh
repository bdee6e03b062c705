#!/bin/bash
#SBATCH --nodes=1 --time=30 --exclusive
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=200
train_and_check_metrics \
    'mean(data["train/fresh_logprob_error"]) < 0.01' \
    'data["validation/reward"]["200"] > 0.8'
