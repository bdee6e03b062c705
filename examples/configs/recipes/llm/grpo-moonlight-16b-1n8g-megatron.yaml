# Moonlight (16B), a small DeepSeek-V3, on math.
# Largest hardware it has run on: none. A tiny model of the family has run on 4 CPU ranks.
defaults: ../../grpo_math_1B.yaml
loss_fn:
  reference_policy_kl_penalty: 0
  use_importance_sampling_correction: true
policy:
  model_name: moonshotai/Moonlight-16B-A3B-Instruct
  tokenizer:
    trust_remote_code: true
  max_total_sequence_length: 4096
  train_micro_batch_size: 1
  megatron_cfg:
    expert_model_parallel_size: 8
    activation_checkpointing: true
    optimizer:
      lr: 1e-6
checkpointing:
  checkpoint_dir: results/grpo-moonlight-16b-1n8g-megatron
logger:
  log_dir: logs/grpo-moonlight-16b-1n8g-megatron
cluster:
  gpus_per_node: 8
