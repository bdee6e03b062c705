# LoRA on GLM-5.1 for GSM8K, on 64 H200s.
# Largest hardware it has run on: none. Its kinds of parallelism have run on CPU ranks, on a tiny model.
defaults: grpo-glm5.2-8n8g-megatron-lora.yaml
policy:
  model_name: zai-org/GLM-5.1
checkpointing:
  checkpoint_dir: results/grpo-glm5.1-8n8g-megatron-lora
logger:
  log_dir: logs/grpo-glm5.1-8n8g-megatron-lora
