#!/bin/bash
#SBATCH --nodes=1 --time=10 --exclusive
# Its limits leave a margin from what its recipe reached on a CPU.
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=20
train_and_check_metrics \
    'mean(data["train/loss"], -3) < data["train/loss"]["1"] / 4' \
    'data["validation/val_loss"]["20"] < data["validation/val_loss"]["0"] / 4'
