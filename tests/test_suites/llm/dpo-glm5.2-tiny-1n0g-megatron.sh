#!/bin/bash
#SBATCH --nodes=1 --time=10 --exclusive
# Its limits leave a margin from what its recipe reached on a CPU.
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=40
train_and_check_metrics \
    'abs(data["train/preference_loss"]["1"] - 0.6931) < 0.001' \
    'mean(data["train/preference_loss"], -5) < 0.3' \
    'data["validation/accuracy"]["40"] > 0.9'
