# Full SFT of GLM-5.2 on the Tulu 3 mixture at 8,192 tokens, on 512 GPUs. Every stage starts on a layer with an indexer.
# Largest hardware it has run on: none. It has never run, and its learning rate is a guess.
sft:
  val_period: 50
  val_batches: 2
  val_at_start: true
  val_at_end: true
policy:
  model_name: zai-org/GLM-5.2
  max_total_sequence_length: 8192
  train_global_batch_size: 2048  # most rows are short, and the pipelines need many micro-batches
  train_micro_batch_size: 1
  megatron_cfg:
    tensor_model_parallel_size: 8
    pipeline_model_parallel_size: 8
    num_layers_in_first_pipeline_stage: 14
    num_layers_in_last_pipeline_stage: 16
    expert_model_parallel_size: 64
    activation_checkpointing: true
    optimizer:
      lr: 5e-6
      min_lr: 5e-7
      weight_decay: 0.1
    scheduler:
      lr_decay_style: cosine
      lr_decay_iters: null
      lr_warmup_iters: 10
data:
  train:
    dataset_name: tulu3_sft_mixture
    split_validation_size: 0.005
checkpointing:
  checkpoint_dir: results/sft-glm5.2-64n8g-megatron
  save_period: 50
  keep_top_k: 1
  checkpoint_must_save_by: "00:03:45:00"
logger:
  log_dir: logs/sft-glm5.2-64n8g-megatron
  tensorboard_enabled: true
cluster:
  num_nodes: 64
  gpus_per_node: 8
