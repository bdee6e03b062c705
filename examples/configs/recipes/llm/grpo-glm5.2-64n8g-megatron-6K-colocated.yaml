# Full training of GLM-5.2 on DAPO-Math at 6,144 tokens, on 512 GPUs. Every stage starts on a layer with an indexer.
# Largest hardware it has run on: none. Its kinds of parallelism have run together on 8 CPU ranks, on a tiny model.
defaults: ../../grpo_math_1B.yaml
grpo:
  num_prompts_per_step: 16
  num_generations_per_prompt: 8
  max_num_epochs: 10
  max_num_steps: 10000
  use_leave_one_out_baseline: false
  val_at_start: true
  max_val_samples: 128
loss_fn:
  reference_policy_kl_penalty: 0
  ratio_clip_max: 0.28
  ratio_clip_c: 10
  use_importance_sampling_correction: true
  truncated_importance_sampling_type: tis
  truncated_importance_sampling_ratio: 2
policy:
  model_name: zai-org/GLM-5.2
  max_total_sequence_length: 6144
  train_global_batch_size: 128
  train_micro_batch_size: 1
  megatron_cfg:
    tensor_model_parallel_size: 2
    context_parallel_size: 8
    pipeline_model_parallel_size: 8
    num_layers_in_first_pipeline_stage: 14
    num_layers_in_last_pipeline_stage: 16
    expert_model_parallel_size: 64
    activation_checkpointing: true
    optimizer:
      lr: 1e-6
      weight_decay: 0.1
      optimizer_cpu_offload: true
      optimizer_offload_fraction: 1
    scheduler:
      lr_warmup_iters: 10
      lr_warmup_init: 0
  generation:
    max_new_tokens: 4096
    vllm_cfg:
      tensor_parallel_size: 32
      expert_parallel_size: 128
      gpu_memory_utilization: 0.5
      enforce_eager: true
data:
  max_input_seq_length: 2048
  train:
    dataset_name: DAPOMath17K
    split_validation_size: 0
  validation:
    dataset_name: DAPOMathAIME2024
  default:
    prompt_file: null
env:
  math:
    num_workers: 16
    math_verify_impl: dapo_math_verify
checkpointing:
  checkpoint_dir: results/grpo-glm5.2-64n8g-megatron-6K-colocated
  save_period: 3
  keep_top_k: 1
  checkpoint_must_save_by: "00:03:45:00"
logger:
  log_dir: logs/grpo-glm5.2-64n8g-megatron-6K-colocated
  tensorboard_enabled: true
cluster:
  num_nodes: 64
  gpus_per_node: 8
