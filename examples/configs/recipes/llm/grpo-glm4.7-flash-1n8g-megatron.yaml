# GLM-4.7-Flash (30B) on one node, with every kind of parallelism, and its MTP layer trained. The last stage has that
# layer beside its own 23.
# Largest hardware it has run on: none. Its miniature has run on CPU ranks, and on ranks that share one GPU.
defaults: ../../grpo_math_1B.yaml
grpo:
  num_prompts_per_step: 16
  num_generations_per_prompt: 8
  max_num_steps: 100
loss_fn:
  reference_policy_kl_penalty: 0
  use_importance_sampling_correction: true
policy:
  model_name: zai-org/GLM-4.7-Flash
  max_total_sequence_length: 4096
  train_global_batch_size: 128
  train_micro_batch_size: 2
  megatron_cfg:
    tensor_model_parallel_size: 2
    context_parallel_size: 2
    pipeline_model_parallel_size: 2
    num_layers_in_last_pipeline_stage: 23
    expert_model_parallel_size: 4
    mtp_num_layers: 1
    mtp_loss_scaling_factor: 0.1
    activation_checkpointing: true
    optimizer:
      lr: 1e-6
      optimizer_cpu_offload: true
      optimizer_offload_fraction: 1
  generation:
    vllm_cfg:
      tensor_parallel_size: 4
checkpointing:
  checkpoint_dir: results/grpo-glm4.7-flash-1n8g-megatron
logger:
  log_dir: logs/grpo-glm4.7-flash-1n8g-megatron
cluster:
  gpus_per_node: 8
