# DPO of GLM-5.2 with LoRA on HelpSteer3, on 64 GPUs. The reference model is the policy with its adapter switched off.
# Largest hardware it has run on: none. It has never run, and its learning rate is a guess.
dpo:
  val_period: 25
  val_batches: 4
  val_at_end: true
  reference_policy_kl_penalty: 0.1
policy:
  model_name: zai-org/GLM-5.2
  max_total_sequence_length: 4096
  train_global_batch_size: 128
  train_micro_batch_size: 2
  megatron_cfg:
    tensor_model_parallel_size: 8
    expert_model_parallel_size: 64
    activation_checkpointing: true
    peft:
      enabled: true
      dim: 16
    optimizer:
      lr: 1e-5
      weight_decay: 0
    scheduler:
      lr_warmup_iters: 10
data:
  train:
    dataset_name: HelpSteer3
  validation:
    dataset_name: HelpSteer3
checkpointing:
  checkpoint_dir: results/dpo-glm5.2-8n8g-megatron-lora
  save_period: 25
logger:
  log_dir: logs/dpo-glm5.2-8n8g-megatron-lora
  tensorboard_enabled: true
cluster:
  num_nodes: 8
  gpus_per_node: 8
