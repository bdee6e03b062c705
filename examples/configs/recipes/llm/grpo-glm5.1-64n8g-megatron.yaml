# Full training of GLM-5.1 (744B) on 512 GPUs, colocated. 2,048 tokens is index_topk, so attention stays dense.
# Largest hardware it has run on: none. Its miniature has run on CPU ranks, and on ranks that share one GPU.
defaults: ../../grpo_math_1B.yaml
grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 30
loss_fn:
  use_importance_sampling_correction: true
policy:
  model_name: zai-org/GLM-5.1
  max_total_sequence_length: 2048
  train_global_batch_size: 64
  train_micro_batch_size: 1
  logprob_chunk_size: 2048
  sequence_packing:
    enabled: false
  megatron_cfg:
    tensor_model_parallel_size: 8
    pipeline_model_parallel_size: 8
    num_layers_in_first_pipeline_stage: 9
    num_layers_in_last_pipeline_stage: 9
    expert_model_parallel_size: 64
    moe_token_dispatcher_type: allgather
    moe_router_dtype: fp64
    activation_checkpointing: true
    optimizer:
      lr: 5e-7
      min_lr: 5e-8
      weight_decay: 0
    scheduler:
      lr_warmup_iters: 2
      lr_warmup_init: 5e-8
  generation:
    vllm_cfg:
      tensor_parallel_size: 32
      expert_parallel_size: 128
      gpu_memory_utilization: 0.5
      enforce_eager: true
checkpointing:
  checkpoint_dir: results/grpo-glm5.1-64n8g-megatron
logger:
  log_dir: logs/grpo-glm5.1-64n8g-megatron
  tensorboard_enabled: true
cluster:
  num_nodes: 64
  gpus_per_node: 8
