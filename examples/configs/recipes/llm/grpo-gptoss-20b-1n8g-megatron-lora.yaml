# LoRA on gpt-oss-20b's attention and experts, from its published MXFP4 weights.
# Largest hardware it has run on: none. A tiny model of the family has run on 4 CPU ranks.
defaults: ../../grpo_math_1B.yaml
loss_fn:
  reference_policy_kl_penalty: 0
  use_importance_sampling_correction: true
policy:
  model_name: openai/gpt-oss-20b
  max_total_sequence_length: 4096
  train_micro_batch_size: 1
  megatron_cfg:
    expert_model_parallel_size: 8
    activation_checkpointing: true
    peft:
      enabled: true
      dim: 16
    optimizer:
      lr: 1e-5
  generation:
    vllm_cfg:
      tensor_parallel_size: 2
checkpointing:
  checkpoint_dir: results/grpo-gptoss-20b-1n8g-megatron-lora
logger:
  log_dir: logs/grpo-gptoss-20b-1n8g-megatron-lora
cluster:
  gpus_per_node: 8
