# SmolLM2 is shown how to call a calculator, in a third of its conversations. GRPO then teaches it to always do so.
# Its own chat template shows no tools, so this recipe gives it one that does.
# Largest hardware it has run on: one GPU.
defaults: sft-smollm2-135m-1n0g-megatron.yaml
sft:
  max_num_steps: 24
policy:
  precision: bfloat16
  max_total_sequence_length: 256
  tokenizer:
    chat_template: examples/prompts/smollm2_tools.jinja
  megatron_cfg:
    optimizer:
      lr: 1e-4
data:
  train:
    dataset_name: CalculatorChats
    split_validation_size: 0.016
checkpointing:
  checkpoint_dir: results/sft-smollm2-135m-1n1g-megatron-calculator
  save_period: 24
  save_optimizer: false
logger:
  log_dir: logs/sft-smollm2-135m-1n1g-megatron-calculator
cluster:
  gpus_per_node: 1
