# DPO of Qwen2.5-1.5B on HelpSteer3 with two GPUs, and a parent for other DPO recipes.
# A key that is not set here has the default in docs/config.md.
# Largest hardware it has run on: none.
dpo:
  max_num_steps: 150
  val_period: 25
  val_batches: 8
  val_global_batch_size: 8
  val_at_start: true
policy:
  model_name: Qwen/Qwen2.5-1.5B
  max_total_sequence_length: 1024
  train_global_batch_size: 128
  train_micro_batch_size: 2
  megatron_cfg:
    tensor_model_parallel_size: 2  # NeMo-RL's recipes inherit this
    optimizer:
      min_lr: 5e-6
      weight_decay: 0.1
      adam_beta2: 0.98
    scheduler:
      lr_warmup_iters: 1
      lr_warmup_init: 1e-8
data:
  train:
    dataset_name: HelpSteer3
  validation:
    dataset_name: HelpSteer3
checkpointing:
  checkpoint_dir: results/dpo
  metric_name: val:loss
  higher_is_better: false
  save_period: 50
logger:
  log_dir: logs/dpo
cluster:
  gpus_per_node: 2
