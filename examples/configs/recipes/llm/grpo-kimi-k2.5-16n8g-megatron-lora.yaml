# LoRA on Kimi-K2.5's text model, from its published INT4 weights.
# Largest hardware it has run on: none. A tiny model of the family has run on 4 CPU ranks.
defaults: grpo-kimi-k2-16n8g-megatron-lora.yaml
policy:
  model_name: moonshotai/Kimi-K2.5
checkpointing:
  checkpoint_dir: results/grpo-kimi-k2.5-16n8g-megatron-lora
logger:
  log_dir: logs/grpo-kimi-k2.5-16n8g-megatron-lora
