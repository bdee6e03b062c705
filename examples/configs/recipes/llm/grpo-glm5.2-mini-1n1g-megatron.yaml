# GLM-5.2 at its real widths, with 3 layers and 8 experts, on one 80 GB GPU. Ten worked examples make every prompt
# longer than 4,096 tokens, twice index_topk. Random weights solve nothing, so the reward is synthetic.
# Offline, add data.train.data_path=<a copy of GSM8K's train.jsonl>.
# Largest hardware it has run on: one H100.
grpo:
  num_prompts_per_step: 3
  num_generations_per_prompt: 8
  max_num_steps: 10
  use_leave_one_out_baseline: false
loss_fn:
  reference_policy_kl_penalty: 0
  use_importance_sampling_correction: true
policy:
  model_name: examples/models/glm5.2-mini
  random_init: true
  tokenizer:
    name: bytes
  max_total_sequence_length: 7168
  train_micro_batch_size: 1
  megatron_cfg:
    activation_checkpointing: true
    optimizer:
      lr: 1e-6
    scheduler:
      lr_warmup_iters: 0
  generation:
    backend: transformers
    max_new_tokens: 64
data:
  train:
    dataset_name: GSM8K
    num_shots: 10
    env_name: synthetic
env:
  synthetic:
    reward: nemo_rl.environments.toy.coin_flip
    num_workers: 1
checkpointing:
  enabled: false  # its random model is only for tests
logger:
  log_dir: logs/grpo-glm5.2-mini-1n1g-megatron
