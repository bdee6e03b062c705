# A random, tiny GLM-5.2 is fine-tuned to name the commonest of about 27 letters. It needs no download.
# docs/post-training.md goes on from its checkpoint with DPO and GRPO.
# Largest hardware it has run on: one H200, for four steps.
sft:
  max_num_steps: 20
  val_at_start: true
  val_at_end: true
policy:
  model_name: examples/models/glm5.2-tiny
  random_init: true
  precision: float32
  max_total_sequence_length: 48
  train_global_batch_size: 32
  sequence_packing:
    train_mb_tokens: 1024
    logprob_mb_tokens: 1024
  megatron_cfg:
    optimizer:
      lr: 3e-4
      weight_decay: 0
    scheduler:
      lr_warmup_iters: 0
data:
  train:
    dataset_name: CommonestLetter
    split_validation_size: 0.0625
checkpointing:
  checkpoint_dir: results/sft-glm5.2-tiny-1n0g-megatron
logger:
  log_dir: logs/sft-glm5.2-tiny-1n0g-megatron
cluster:
  gpus_per_node: 0
