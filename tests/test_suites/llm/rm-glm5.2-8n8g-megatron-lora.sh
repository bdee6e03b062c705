#!/bin/bash
#SBATCH --nodes=8 --gpus-per-node=8 --time=240 --exclusive
# This script has never run: its limits and its time are estimates.
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=100
train_and_check_metrics \
    'mean(data["train/loss"], -10) < 0.65' \
    'data["validation/accuracy"]["100"] > 0.65'
