# A random, tiny GLM-5.2 learns from a teacher alone, with no reward. It needs no download.
# As it stands the teacher is random too. docs/algorithm.md trains a real one in a minute, to be named with
#   +on_policy_distillation.teacher_model_by_agent_name.letters=FOLDER
# Largest hardware it has run on: 2 CPU cores.
defaults: grpo-glm5.2-tiny-1n0g-megatron.yaml
grpo:
  num_prompts_per_step: 64
  num_generations_per_prompt: 1
  max_num_steps: 60
  seed: 7  # other starting weights than the teacher had
  use_leave_one_out_baseline: true
  adv_estimator:
    name: opd
on_policy_distillation:
  enabled: true
  teacher_model_by_agent_name:
    untrained: examples/models/glm5.2-tiny
  default_teacher_alias: untrained
  teacher_overrides:
    untrained:
      random_init: true
  kl_over: vocabulary
  kl_type: mixed
data:
  train:
    seed: 42  # the teacher's, so that the same prompts are held out
logger:
  log_dir: logs/distillation-glm5.2-tiny-1n0g-megatron
