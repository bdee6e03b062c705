# The mini GLM-5.2 with LoRA and routing replay.
# Largest hardware it has run on: one GPU.
defaults: grpo-glm5.2-mini-1n1g-megatron.yaml
policy:
  router_replay:
    enabled: true
  megatron_cfg:
    peft:
      enabled: true
      dim: 16
    optimizer:
      lr: 1e-5
logger:
  log_dir: logs/grpo-glm5.2-mini-1n1g-megatron-lora
