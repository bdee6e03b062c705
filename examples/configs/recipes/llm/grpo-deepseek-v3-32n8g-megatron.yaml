# DeepSeek-V3 on math, from its published FP8 weights.
# Largest hardware it has run on: none. A tiny model of the family has run on 4 CPU ranks.
defaults: ../../grpo_math_1B.yaml
loss_fn:
  reference_policy_kl_penalty: 0
  use_importance_sampling_correction: true
policy:
  model_name: deepseek-ai/DeepSeek-V3
  max_total_sequence_length: 4096
  train_micro_batch_size: 1
  megatron_cfg:
    tensor_model_parallel_size: 4
    pipeline_model_parallel_size: 8
    num_layers_in_last_pipeline_stage: 5
    expert_model_parallel_size: 32
    activation_checkpointing: true
    optimizer:
      lr: 1e-6
      optimizer_cpu_offload: true
      optimizer_offload_fraction: 1
  generation:
    vllm_cfg:
      tensor_parallel_size: 32
      gpu_memory_utilization: 0.75
checkpointing:
  checkpoint_dir: results/grpo-deepseek-v3-32n8g-megatron
logger:
  log_dir: logs/grpo-deepseek-v3-32n8g-megatron
cluster:
  num_nodes: 32
  gpus_per_node: 8
