# A reward model from Qwen2.5-1.5B and HelpSteer3 with one GPU, and a parent for other reward models' recipes.
# A key that is not set here has the default in docs/config.md.
# Largest hardware it has run on: none.
rm:
  val_period: 16
  val_global_batch_size: 32
policy:
  model_name: Qwen/Qwen2.5-1.5B
  max_total_sequence_length: 8192
  train_global_batch_size: 128
  train_micro_batch_size: 1
  megatron_cfg:
    optimizer:
      lr: 2e-6
      min_lr: 1.9999e-6
      weight_decay: 0.1
      adam_beta2: 0.98
      adam_eps: 1e-5
    scheduler:
      lr_warmup_iters: 50
      lr_warmup_init: 1.9999e-6
data:
  train:
    dataset_name: HelpSteer3
  validation:
    dataset_name: HelpSteer3
checkpointing:
  checkpoint_dir: results/rm
  metric_name: val:loss
  higher_is_better: false
  save_period: 16
logger:
  log_dir: logs/rm
