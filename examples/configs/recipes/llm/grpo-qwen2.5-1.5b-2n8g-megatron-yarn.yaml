# Qwen2.5-1.5B with its context doubled by YaRN.
# Largest hardware it has run on: none. A tiny model of the family has run on 4 CPU ranks.
defaults: ../../grpo_math_1B.yaml
loss_fn:
  reference_policy_kl_penalty: 0
  use_importance_sampling_correction: true
policy:
  hf_config_overrides:
    rope_scaling:
      rope_type: yarn
      factor: 2
      original_max_position_embeddings: 131072
  max_total_sequence_length: 262144
  train_micro_batch_size: 1
  megatron_cfg:
    tensor_model_parallel_size: 2
    context_parallel_size: 8
    activation_checkpointing: true
    optimizer:
      lr: 1e-6
checkpointing:
  checkpoint_dir: results/grpo-qwen2.5-1.5b-2n8g-megatron-yarn
logger:
  log_dir: logs/grpo-qwen2.5-1.5b-2n8g-megatron-yarn
cluster:
  num_nodes: 2
  gpus_per_node: 8
