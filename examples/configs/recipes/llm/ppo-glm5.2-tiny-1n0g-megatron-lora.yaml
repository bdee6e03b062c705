# The tiny GLM-5.2 learns its task with PPO and LoRA. Its critic is an adapter and a head on the policy's base.
# Largest hardware it has run on: one H200, for twelve steps.
defaults: ppo-glm5.2-tiny-1n0g-megatron.yaml
policy:
  router_replay:
    enabled: true
  megatron_cfg:
    peft:
      enabled: true
    optimizer:
      lr: 1e-3
logger:
  log_dir: logs/ppo-glm5.2-tiny-1n0g-megatron-lora
