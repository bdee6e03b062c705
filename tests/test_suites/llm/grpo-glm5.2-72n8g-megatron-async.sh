#!/bin/bash
#SBATCH --nodes=72 --gpus-per-node=8 --time=240 --exclusive
# This script has never run: its limits and its time are estimates.
# Four steps cannot show a rising reward, so the checks ask that the weights are updated.
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=4
STEPS_PER_RUN=2
train_and_check_metrics \
    'max(data["train/max_trajectory_age"]) <= 1' \
    'mean(data["train/fresh_logprob_error"]) < 0.05' \
    'max(data["train/reward"]) > 0.1' \
    'median(data["train/grad_norm"]) > 0' \
    'max(data["train/lr"]) > 0'
