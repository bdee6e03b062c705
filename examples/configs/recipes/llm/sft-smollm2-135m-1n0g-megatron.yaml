# A real model is fine-tuned to answer a sum with the number alone, on a laptop.
# Largest hardware it has run on: 2 CPU cores.
sft:
  max_num_steps: 10
  val_period: 0
  val_at_start: true
  val_at_end: true
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: float32
  max_total_sequence_length: 128
  train_global_batch_size: 8
  megatron_cfg:
    optimizer:
      lr: 3e-5
      weight_decay: 0
    scheduler:
      lr_warmup_iters: 0
data:
  train:
    dataset_name: Sums
    split_validation_size: 0.1
checkpointing:
  checkpoint_dir: results/sft-smollm2-135m-1n0g-megatron
logger:
  log_dir: logs/sft-smollm2-135m-1n0g-megatron
cluster:
  gpus_per_node: 0
