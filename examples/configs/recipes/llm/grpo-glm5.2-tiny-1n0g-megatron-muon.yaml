# The tiny GLM-5.2 learns its task with Muon, cautious weight decay and moments in bfloat16.
# Largest hardware it has run on: 2 CPU cores.
defaults: grpo-glm5.2-tiny-1n0g-megatron.yaml
policy:
  megatron_cfg:
    optimizer:
      optimizer: muon
      lr: 1e-3
      muon_nesterov: true
      muon_extra_scale_factor: 0.2
      weight_decay: 0.01
      cautious_weight_decay: true
      exp_avg_dtype: bfloat16
      exp_avg_sq_dtype: bfloat16
logger:
  log_dir: logs/grpo-glm5.2-tiny-1n0g-megatron-muon
