# The parent of recipes that were written for NeMo-RL's Megatron back end.
# Largest hardware it has run on: none.
defaults: grpo_math_1B.yaml
policy:
  generation_batch_size: 64
checkpointing:
  checkpoint_dir: results/grpo_megatron
logger:
  log_dir: logs/grpo_math_1B_megatron
