# The 5-layer smoke test with LoRA and routing replay, on 4 GPUs.
# Largest hardware it has run on: none.
defaults: grpo-glm5.2-5layer-1n4g-megatron.yaml
policy:
  router_replay:
    enabled: true
  megatron_cfg:
    peft:
      enabled: true
      dim: 16
    optimizer:
      lr: 1e-5
      optimizer_cpu_offload: false
      optimizer_offload_fraction: 0
checkpointing:
  checkpoint_dir: results/grpo-glm5.2-5layer-1n4g-megatron-lora
logger:
  log_dir: logs/grpo-glm5.2-5layer-1n4g-megatron-lora
