#!/bin/bash
#SBATCH --nodes=1 --gpus-per-node=1 --time=20 --exclusive
# This script has passed on one H200, with a mean gen_kl_error of 0.0026.
# The reward is synthetic, so nothing is to converge.
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=10
train_and_check_metrics \
    'mean(data["train/gen_kl_error"]) < 0.01' \
    'min(data["train/mean_prompt_length"]) > 4096' \
    'max(data["train/grad_norm"]) > 0'
