# The tiny GLM-5.2 learns its task with LoRA on a base in 4 bits.
# Largest hardware it has run on: 2 CPU cores.
defaults: grpo-glm5.2-tiny-1n0g-megatron-lora.yaml
policy:
  megatron_cfg:
    peft:
      base_precision: nf4
logger:
  log_dir: logs/grpo-glm5.2-tiny-1n0g-megatron-qlora
