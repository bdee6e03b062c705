# GRPO on math with Qwen2.5-1.5B and one GPU: the default recipe, and a parent for others.
# A key that is not set here has the default in docs/config.md.
# Largest hardware it has run on: none.
policy:
  model_name: Qwen/Qwen2.5-1.5B
  train_global_batch_size: 512
data:
  train:
    dataset_name: OpenMathInstruct-2
    split_validation_size: 0.05
  default:
    prompt_file: examples/prompts/cot.txt
logger:
  log_dir: logs/grpo_math_1B
checkpointing:
  checkpoint_dir: results/grpo
