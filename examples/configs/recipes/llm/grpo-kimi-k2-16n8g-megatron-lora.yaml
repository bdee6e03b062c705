# LoRA on Kimi-K2 (1T), from its published FP8 weights.
# Largest hardware it has run on: none. A tiny model of the family has run on 4 CPU ranks.
defaults: ../../grpo_math_1B.yaml
loss_fn:
  reference_policy_kl_penalty: 0
  use_importance_sampling_correction: true
policy:
  model_name: moonshotai/Kimi-K2-Instruct
  tokenizer:
    trust_remote_code: true
  max_total_sequence_length: 4096
  train_micro_batch_size: 1
  megatron_cfg:
    tensor_model_parallel_size: 8
    expert_model_parallel_size: 128
    activation_checkpointing: true
    peft:
      enabled: true
      dim: 16
    optimizer:
      lr: 1e-5
  generation:
    vllm_cfg:
      tensor_parallel_size: 64
      expert_parallel_size: 64
      gpu_memory_utilization: 0.75
checkpointing:
  checkpoint_dir: results/grpo-kimi-k2-16n8g-megatron-lora
logger:
  log_dir: logs/grpo-kimi-k2-16n8g-megatron-lora
cluster:
  num_nodes: 16
  gpus_per_node: 8
