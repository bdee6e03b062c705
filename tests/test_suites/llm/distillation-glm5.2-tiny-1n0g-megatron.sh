#!/bin/bash
#SBATCH --nodes=1 --time=30 --exclusive
# This script has never run. Its limits are set below what its commands reached on 2 CPU cores (docs/performance.md).
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=60
exit_if_max_steps_reached
TEACHER=$EXP_DIR/teacher
if [[ ! -d $TEACHER/model ]]; then
    cd "$PROJECT_ROOT"
    uv run examples/run_grpo.py --config grpo-glm5.2-tiny-1n0g-megatron checkpointing.enabled=true \
        "logger.log_dir=$(_literal "$TEACHER/logs")" "checkpointing.checkpoint_dir=$(_literal "$TEACHER/ckpts")"
    uv run nemo-rl export "$TEACHER/ckpts" "$TEACHER/model"
fi
train "++on_policy_distillation.teacher_model_by_agent_name.letters=$(_literal "$TEACHER/model")" "$@"
check_metrics \
    'max(data["train/token_mult_prob_error"]) < 1.01' \
    'mean(data["train/teacher_kl"], -10) < 0.1' \
    'data["validation/reward"]["0"] < 0.3' \
    'data["validation/reward"]["60"] > 0.9'
