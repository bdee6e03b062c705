# LoRA on the dense Qwen2.5-1.5B, on one GPU.
# Largest hardware it has run on: none.
defaults: ../../grpo_math_1B.yaml
grpo:
  max_num_steps: 100
policy:
  megatron_cfg:
    peft:
      enabled: true
      dim: 32
    optimizer:
      lr: 5e-5
checkpointing:
  checkpoint_dir: results/grpo-qwen2.5-1.5b-1n1g-megatron-lora
logger:
  log_dir: logs/grpo-qwen2.5-1.5b-1n1g-megatron-lora
  tensorboard_enabled: true
