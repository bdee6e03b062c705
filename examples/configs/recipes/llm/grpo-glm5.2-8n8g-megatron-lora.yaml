# LoRA on GLM-5.2 for GSM8K, on 64 H200s, colocated. Check it with `--gpu h200`.
# Largest hardware it has run on: none. Its miniature has run on CPU ranks, and on ranks that share one GPU.
defaults: ../../grpo_math_1B.yaml
grpo:
  num_prompts_per_step: 16
  num_generations_per_prompt: 8
  max_num_steps: 50
  use_leave_one_out_baseline: false
loss_fn:
  reference_policy_kl_penalty: 0
  ratio_clip_max: 0.28
  use_importance_sampling_correction: true
  truncated_importance_sampling_type: tis
  truncated_importance_sampling_ratio: 2
policy:
  model_name: zai-org/GLM-5.2
  max_total_sequence_length: 1024
  train_global_batch_size: 128
  router_replay:
    enabled: true
  megatron_cfg:
    tensor_model_parallel_size: 8
    expert_model_parallel_size: 32
    activation_checkpointing: true
    peft:
      enabled: true
      dim: 16
    optimizer:
      lr: 1e-5
      weight_decay: 0
    scheduler:
      lr_warmup_iters: 0
  generation:
    vllm_cfg:
      tensor_parallel_size: 32  # vLLM's adapters do not work in engines that share their experts
      expert_parallel_size: 32
      gpu_memory_utilization: 0.7
      enforce_eager: true
data:
  train:
    dataset_name: GSM8K
checkpointing:
  checkpoint_dir: results/grpo-glm5.2-8n8g-megatron-lora
logger:
  log_dir: logs/grpo-glm5.2-8n8g-megatron-lora
  tensorboard_enabled: true
cluster:
  num_nodes: 8
  gpus_per_node: 8
