# SmolLM2 learns to add with LoRA, on one GPU, with colocated vLLM.
# Largest hardware it has run on: one GPU.
defaults: grpo-smollm2-135m-1n1g-megatron.yaml
policy:
  megatron_cfg:
    peft:
      enabled: true
      dim: 16
    optimizer:
      lr: 2e-4
checkpointing:
  checkpoint_dir: results/grpo-smollm2-135m-1n1g-megatron-lora
logger:
  log_dir: logs/grpo-smollm2-135m-1n1g-megatron-lora
