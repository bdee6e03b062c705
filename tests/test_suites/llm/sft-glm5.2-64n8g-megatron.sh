#!/bin/bash
#SBATCH --nodes=64 --gpus-per-node=8 --time=240 --exclusive
# This script has never run: its limits and its time are estimates.
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=50
train_and_check_metrics \
    'median(data["train/grad_norm"]) > 0' \
    'data["validation/val_loss"]["50"] < data["validation/val_loss"]["0"]'
