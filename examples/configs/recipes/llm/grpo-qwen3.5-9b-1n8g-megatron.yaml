# Qwen3.5-9B on math.
# Largest hardware it has run on: none. A tiny model of the family has run on 4 CPU ranks.
defaults: ../../grpo_math_1B.yaml
loss_fn:
  reference_policy_kl_penalty: 0
  use_importance_sampling_correction: true
policy:
  model_name: Qwen/Qwen3.5-9B
  max_total_sequence_length: 4096
  train_micro_batch_size: 1
  megatron_cfg:
    tensor_model_parallel_size: 4
    activation_checkpointing: true
    optimizer:
      lr: 1e-6
checkpointing:
  checkpoint_dir: results/grpo-qwen3.5-9b-1n8g-megatron
logger:
  log_dir: logs/grpo-qwen3.5-9b-1n8g-megatron
cluster:
  gpus_per_node: 8
