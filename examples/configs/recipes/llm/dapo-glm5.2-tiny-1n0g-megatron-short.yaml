# The short tiny GLM under DAPO: dynamic sampling, a higher clip, and two updates a step so that the clip acts.
# Largest hardware it has run on: 2 CPU cores.
defaults: grpo-glm5.2-tiny-1n0g-megatron-short.yaml
grpo:
  max_num_steps: 15
  use_dynamic_sampling: true
  batch_multiplier: 1.5
loss_fn:
  ratio_clip_max: 0.28
  ratio_clip_c: 10
  use_importance_sampling_correction: true
policy:
  train_global_batch_size: 64
logger:
  log_dir: logs/dapo-glm5.2-tiny-1n0g-megatron-short
