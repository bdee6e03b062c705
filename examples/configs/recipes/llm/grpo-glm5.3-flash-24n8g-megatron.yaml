# The text model of GLM-5.3-Flash on math.
# Largest hardware it has run on: none. A tiny model of the family has run on 4 CPU ranks.
defaults: ../../grpo_math_1B.yaml
loss_fn:
  reference_policy_kl_penalty: 0
  use_importance_sampling_correction: true
policy:
  model_name: zai-org/GLM-5.3-Flash
  max_total_sequence_length: 4096
  train_micro_batch_size: 1
  router_replay:
    enabled: true
  megatron_cfg:
    tensor_model_parallel_size: 4
    pipeline_model_parallel_size: 3
    expert_model_parallel_size: 32
    activation_checkpointing: true
    optimizer:
      lr: 1e-6
  generation:
    vllm_cfg:
      tensor_parallel_size: 16
      expert_parallel_size: 16
checkpointing:
  checkpoint_dir: results/grpo-glm5.3-flash-24n8g-megatron
logger:
  log_dir: logs/grpo-glm5.3-flash-24n8g-megatron
cluster:
  num_nodes: 24
  gpus_per_node: 8
