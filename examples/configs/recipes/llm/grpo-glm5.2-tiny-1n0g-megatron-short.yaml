# The tiny GLM's first 20 steps, on half the batch: the cheapest run whose reward clearly rises.
# Largest hardware it has run on: 2 CPU cores.
defaults: grpo-glm5.2-tiny-1n0g-megatron.yaml
grpo:
  num_generations_per_prompt: 8
  max_num_steps: 20
  val_period: 5
  max_val_samples: 128
logger:
  log_dir: logs/grpo-glm5.2-tiny-1n0g-megatron-short
