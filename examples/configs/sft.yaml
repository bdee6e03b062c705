# SFT of Qwen2.5-1.5B on SQuAD with one GPU, and a parent for other SFT recipes.
# A key that is not set here has the default in docs/config.md.
# Largest hardware it has run on: none.
sft:
  max_num_steps: 60
  val_batches: 8
  val_global_batch_size: 32
  val_at_start: true
policy:
  model_name: Qwen/Qwen2.5-1.5B
  max_total_sequence_length: 1024
  train_micro_batch_size: 1
  megatron_cfg:
    optimizer:
      min_lr: 4.9999e-6
      weight_decay: 0.1
      adam_beta2: 0.98
      adam_eps: 1e-5
    scheduler:
      lr_warmup_iters: 50
      lr_warmup_init: 4.9999e-6
data:
  train:
    dataset_name: squad
  validation:
    dataset_name: squad
checkpointing:
  checkpoint_dir: results/sft
logger:
  log_dir: logs/sft
