# Qwen3-Next-80B-A3B on math.
# Largest hardware it has run on: none. A tiny model of the family has run on 4 CPU ranks.
defaults: ../../grpo_math_1B.yaml
loss_fn:
  reference_policy_kl_penalty: 0
  use_importance_sampling_correction: true
policy:
  model_name: Qwen/Qwen3-Next-80B-A3B-Instruct
  max_total_sequence_length: 4096
  train_micro_batch_size: 1
  router_replay:
    enabled: true
  megatron_cfg:
    tensor_model_parallel_size: 2
    expert_model_parallel_size: 32
    activation_checkpointing: true
    optimizer:
      lr: 1e-6
  generation:
    vllm_cfg:
      tensor_parallel_size: 8
checkpointing:
  checkpoint_dir: results/grpo-qwen3-next-80b-a3b-4n8g-megatron
logger:
  log_dir: logs/grpo-qwen3-next-80b-a3b-4n8g-megatron
cluster:
  num_nodes: 4
  gpus_per_node: 8
