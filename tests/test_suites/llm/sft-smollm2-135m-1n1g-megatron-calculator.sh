#!/bin/bash
#SBATCH --nodes=1 --gpus-per-node=1 --time=10 --exclusive
# This script has never run. Its limits leave a margin from what its recipe reached on a CPU.
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=24
train_and_check_metrics \
    'median(data["train/grad_norm"]) > 0' \
    'data["validation/val_loss"]["24"] < data["validation/val_loss"]["0"] * 0.6'
