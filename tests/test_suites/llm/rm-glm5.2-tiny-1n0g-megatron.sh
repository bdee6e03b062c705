#!/bin/bash
#SBATCH --nodes=1 --time=10 --exclusive
# Its limits leave a margin from what its recipe reached on a CPU.
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=100
train_and_check_metrics \
    'mean(data["train/loss"], -10) < 0.35' \
    'data["validation/accuracy"]["100"] > 0.9'
