# A real model learns to add, on one GPU, with colocated vLLM.
# Largest hardware it has run on: one GPU.
defaults: grpo-smollm2-135m-1n0g-megatron.yaml
grpo:
  num_prompts_per_step: 16
  max_num_steps: 40
  max_num_epochs: 2
  max_val_samples: null
  val_num_generations_per_prompt: 4
  val_period: 10
policy:
  precision: bfloat16
  sequence_packing:
    train_mb_tokens: 3072  # a whole step
    logprob_mb_tokens: 3072
  generation:
    backend: vllm
    vllm_cfg:
      enforce_eager: false
checkpointing:
  checkpoint_dir: results/grpo-smollm2-135m-1n1g-megatron
logger:
  log_dir: logs/grpo-smollm2-135m-1n1g-megatron
cluster:
  gpus_per_node: 1
