#!/bin/bash
#SBATCH --nodes=8 --gpus-per-node=8 --time=240 --exclusive
# This script has never run: its limits and its time are estimates.
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=20
train_and_check_metrics \
    'mean(data["train/gen_kl_error"]) < 0.01' \
    'mean(data["train/tool_calls_per_sample"], -5) > 0.5' \
    'mean(data["train/reward"], -5) > 0.8'
