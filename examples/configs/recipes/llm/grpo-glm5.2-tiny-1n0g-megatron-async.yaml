# The tiny GLM-5.2 learns its task while its engine generates a step ahead, and is refitted in the middle of responses.
# Largest hardware it has run on: 2 CPU cores.
defaults: grpo-glm5.2-tiny-1n0g-megatron.yaml
grpo:
  async_grpo:
    enabled: true
    in_flight_weight_updates: true
loss_fn:
  use_importance_sampling_correction: true
  truncated_importance_sampling_type: tis
  truncated_importance_sampling_ratio: 2
policy:
  generation:
    colocated:
      enabled: false
    guard:
      max_drift_per_step: 1 # the first updates of a random model move it far
logger:
  log_dir: logs/grpo-glm5.2-tiny-1n0g-megatron-async
