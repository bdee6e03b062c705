# The tiny GLM-5.2 learns its task with LoRA and routing replay.
# Largest hardware it has run on: 2 CPU cores.
defaults: grpo-glm5.2-tiny-1n0g-megatron.yaml
policy:
  router_replay:
    enabled: true
  megatron_cfg:
    peft:
      enabled: true
    optimizer:
      lr: 1e-3
logger:
  log_dir: logs/grpo-glm5.2-tiny-1n0g-megatron-lora
