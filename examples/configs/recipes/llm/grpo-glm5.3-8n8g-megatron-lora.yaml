# LoRA on GLM-5.3 for GSM8K, on 64 H200s. Its sizes are taken to be those of GLM-5.2.
# Largest hardware it has run on: none. Its kinds of parallelism have run on CPU ranks, on a tiny model.
defaults: grpo-glm5.2-8n8g-megatron-lora.yaml
policy:
  model_name: zai-org/GLM-5.3
checkpointing:
  checkpoint_dir: results/grpo-glm5.3-8n8g-megatron-lora
logger:
  log_dir: logs/grpo-glm5.3-8n8g-megatron-lora
