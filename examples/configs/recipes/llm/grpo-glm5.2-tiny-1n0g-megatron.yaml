# A random, tiny GLM-5.2 learns to name the commonest of about 27 letters. It needs no download.
# Its index_topk is 16, so every prompt uses sparse attention.
# Largest hardware it has run on: one GPU.
grpo:
  num_prompts_per_step: 16
  num_generations_per_prompt: 16
  max_num_steps: 100
  use_leave_one_out_baseline: false
  val_at_start: true
  val_period: 20
  val_at_end: true
loss_fn:
  reference_policy_kl_penalty: 0
policy:
  model_name: examples/models/glm5.2-tiny
  random_init: true
  precision: float32
  max_total_sequence_length: 48
  generation_batch_size: 256
  sequence_packing:
    train_mb_tokens: 512
    logprob_mb_tokens: 512
  megatron_cfg:
    optimizer:
      lr: 3e-4
      weight_decay: 0
    scheduler:
      lr_warmup_iters: 0
  generation:
    backend: transformers
    max_new_tokens: 2
data:
  train:
    dataset_name: CommonestLetter
    split_validation_size: 0.0625
    env_name: letters
env:
  letters:
    reward: nemo_rl.environments.toy.exact_answer
    num_workers: 1
checkpointing:
  enabled: false  # its random model is only for tests
logger:
  log_dir: logs/grpo-glm5.2-tiny-1n0g-megatron
cluster:
  gpus_per_node: 0
