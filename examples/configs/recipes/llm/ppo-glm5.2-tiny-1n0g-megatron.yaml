# The tiny GLM-5.2 learns its task with PPO, from one response to each prompt. Its critic is a second model.
# Largest hardware it has run on: one H200, for twelve steps.
defaults: grpo-glm5.2-tiny-1n0g-megatron.yaml
grpo: null
ppo:
  num_prompts_per_step: 64
  max_num_steps: 100
  max_num_epochs: -1
  policy_training_start_step: 2
  val_at_start: true
  val_period: 20
  val_at_end: true
logger:
  log_dir: logs/ppo-glm5.2-tiny-1n0g-megatron
