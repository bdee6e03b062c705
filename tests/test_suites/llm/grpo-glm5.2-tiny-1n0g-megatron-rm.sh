#!/bin/bash
#SBATCH --nodes=1 --time=30 --exclusive
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=10
exit_if_max_steps_reached
for stage in sft rm; do
    (cd "$PROJECT_ROOT" && uv run "examples/run_$stage.py" --config "$stage-glm5.2-tiny-1n0g-megatron" cluster.in_process=true \
        "checkpointing.checkpoint_dir=$(_literal "$EXP_DIR/$stage")" "logger.log_dir=$(_literal "$EXP_DIR/${stage}_logs")")
done
train "policy.model_name=$(_literal "$EXP_DIR/sft")" "env.reward_model.model_name=$(_literal "$EXP_DIR/rm")" "$@"
check_metrics \
    'max(data["train/token_mult_prob_error"]) < 1.01' \
    'data["validation/accuracy"]["10"] - data["validation/accuracy"]["0"] > 0.03'
