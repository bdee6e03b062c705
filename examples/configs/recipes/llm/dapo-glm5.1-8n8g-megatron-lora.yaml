# LoRA on GLM-5.1 for DAPO-Math at 4,096 tokens, on 64 H200s.
# Largest hardware it has run on: none. Its kinds of parallelism have run on CPU ranks, on a tiny model.
defaults: dapo-glm5.2-8n8g-megatron-lora.yaml
policy:
  model_name: zai-org/GLM-5.1
checkpointing:
  checkpoint_dir: results/dapo-glm5.1-8n8g-megatron-lora
logger:
  log_dir: logs/dapo-glm5.1-8n8g-megatron-lora
