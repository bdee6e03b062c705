# A real model learns to add, on a laptop.
# Largest hardware it has run on: 2 CPU cores.
grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_num_steps: 10
  use_leave_one_out_baseline: false
  max_val_samples: 64
  val_at_start: true
  val_period: 0
  val_at_end: true
loss_fn:
  reference_policy_kl_penalty: 0
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: float32
  max_total_sequence_length: 256
  generation_batch_size: 64
  megatron_cfg:
    optimizer:
      lr: 1.5e-5
      weight_decay: 0
    scheduler:
      lr_warmup_iters: 0
  generation:
    backend: transformers
    max_new_tokens: 16
    vllm_cfg:
      enforce_eager: true
data:
  train:
    dataset_name: Sums
    split_validation_size: 0.2
    env_name: sums
env:
  sums:
    reward: nemo_rl.environments.toy.last_integer
    num_workers: 1
checkpointing:
  checkpoint_dir: results/grpo-smollm2-135m-1n0g-megatron
logger:
  log_dir: logs/grpo-smollm2-135m-1n0g-megatron
  num_val_samples_to_print: 2
cluster:
  gpus_per_node: 0
