#!/bin/bash
#SBATCH --nodes=1 --time=45 --exclusive
# This script has never run. Its limits are set below what its recipe reached on 2 CPU cores (docs/gyms.md).
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=10
train_and_check_metrics \
    'max(data["train/token_mult_prob_error"]) < 1.01' \
    'data["validation/reward"]["10"] - data["validation/reward"]["0"] > 0.05'
