# DeepSeek-V3.2 on math, at twice its index_topk.
# Largest hardware it has run on: none. A tiny model of the family has run on 4 CPU ranks.
defaults: grpo-deepseek-v3-32n8g-megatron.yaml
policy:
  model_name: deepseek-ai/DeepSeek-V3.2
checkpointing:
  checkpoint_dir: results/grpo-deepseek-v3.2-32n8g-megatron
logger:
  log_dir: logs/grpo-deepseek-v3.2-32n8g-megatron
