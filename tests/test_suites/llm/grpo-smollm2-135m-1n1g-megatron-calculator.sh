#!/bin/bash
#SBATCH --nodes=1 --gpus-per-node=1 --time=15 --exclusive
# Its limits leave a margin from what it reached on one GPU (docs/tools.md).
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=10
exit_if_max_steps_reached
if [[ $0 != */slurm_script ]]; then # under sbatch, `train` starts Ray and runs this script again
    cd "$PROJECT_ROOT"
    uv run examples/run_sft.py --config sft-smollm2-135m-1n1g-megatron-calculator \
        "logger.log_dir=$(_literal "$EXP_DIR/sft_logs")" \
        "checkpointing.checkpoint_dir=$(_literal "$CKPT_DIR/sft")" 2>&1 | tee -a "$RUN_LOG"
fi
train "policy.model_name=$(_literal "$CKPT_DIR/sft")" "checkpointing.checkpoint_dir=$(_literal "$CKPT_DIR/grpo")" "$@"
check_metrics \
    'max(data["train/token_mult_prob_error"]) < 1.06' \
    'mean(data["train/tool_calls_per_sample"], -3) > 0.9' \
    'data["validation/accuracy"]["10"] - data["validation/accuracy"]["0"] > 0.25' \
    'data["validation/accuracy"]["10"] > 0.8'
