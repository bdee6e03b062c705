# LoRA on GLM-5.2 for GSM8K, on 8 H200s, colocated. The trainer and the engine each hold the base in INT4.
# Check it with `--gpu h200`.
# Largest hardware it has run on: none. Its miniature has run on CPU ranks.
defaults: grpo-glm5.2-8n8g-megatron-lora.yaml
policy:
  megatron_cfg:
    expert_model_parallel_size: 8
    peft:
      base_precision: int4
  generation:
    vllm_cfg:
      tensor_parallel_size: 8
      expert_parallel_size: 8
checkpointing:
  checkpoint_dir: results/grpo-glm5.2-1n8g-megatron-qlora
logger:
  log_dir: logs/grpo-glm5.2-1n8g-megatron-qlora
cluster:
  num_nodes: 1
