#!/bin/bash
#SBATCH --nodes=1 --gpus-per-node=4 --time=60 --exclusive
# This script has never run: its limits and its time are estimates.
# The reward is synthetic, so nothing is to converge.
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=5
train_and_check_metrics \
    'mean(data["train/gen_kl_error"]) < 0.01' \
    'max(data["train/mean_total_tokens_per_sample"]) > 2048' \
    'max(data["train/grad_norm"]) > 0'
