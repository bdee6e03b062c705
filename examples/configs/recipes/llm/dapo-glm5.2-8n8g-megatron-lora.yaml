# LoRA on GLM-5.2 for DAPO-Math at 4,096 tokens, twice index_topk, on 64 H200s.
# Largest hardware it has run on: none. Its kinds of parallelism have run on CPU ranks, on a tiny model.
defaults: grpo-glm5.2-8n8g-megatron-lora.yaml
grpo:
  max_num_steps: 100
  max_num_epochs: 2
  use_dynamic_sampling: true
  batch_multiplier: 2
  max_val_samples: 128
policy:
  max_total_sequence_length: 4096
  train_micro_batch_size: 2
data:
  max_input_seq_length: 1024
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
  checkpoint_dir: results/dapo-glm5.2-8n8g-megatron-lora
logger:
  log_dir: logs/dapo-glm5.2-8n8g-megatron-lora
