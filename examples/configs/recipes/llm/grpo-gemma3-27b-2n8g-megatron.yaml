# The text model of Gemma 3 27B on math.
# Largest hardware it has run on: none. A tiny model of the family has run on 4 CPU ranks.
defaults: ../../grpo_math_1B.yaml
loss_fn:
  reference_policy_kl_penalty: 0
  use_importance_sampling_correction: true
policy:
  model_name: google/gemma-3-27b-it
  max_total_sequence_length: 4096
  train_micro_batch_size: 1
  megatron_cfg:
    tensor_model_parallel_size: 8
    activation_checkpointing: true
    optimizer:
      lr: 1e-6
  generation:
    vllm_cfg:
      tensor_parallel_size: 4
checkpointing:
  checkpoint_dir: results/grpo-gemma3-27b-2n8g-megatron
logger:
  log_dir: logs/grpo-gemma3-27b-2n8g-megatron
cluster:
  num_nodes: 2
  gpus_per_node: 8
