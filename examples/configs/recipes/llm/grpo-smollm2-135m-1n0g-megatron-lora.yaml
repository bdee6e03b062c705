# SmolLM2 learns to add with LoRA, on a laptop.
# Largest hardware it has run on: 2 CPU cores.
defaults: grpo-smollm2-135m-1n0g-megatron.yaml
policy:
  megatron_cfg:
    peft:
      enabled: true
    optimizer:
      lr: 3e-4
checkpointing:
  checkpoint_dir: results/grpo-smollm2-135m-1n0g-megatron-lora
logger:
  log_dir: logs/grpo-smollm2-135m-1n0g-megatron-lora
