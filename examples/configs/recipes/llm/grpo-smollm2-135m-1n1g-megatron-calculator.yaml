# SmolLM2 learns to call a calculator for products that it cannot work out, through an agent that uses the openai SDK.
# It makes no call by itself, so run sft-smollm2-135m-1n1g-megatron-calculator first, and start from that:
#   policy.model_name=results/sft-smollm2-135m-1n1g-megatron-calculator
# Its own chat template shows no tools, so both recipes give it one that does.
# Largest hardware it has run on: one GPU.
defaults: grpo-smollm2-135m-1n1g-megatron.yaml
grpo:
  num_prompts_per_step: 8
  max_num_steps: 10
  max_val_samples: 128
  val_num_generations_per_prompt: 1
  val_period: 0
policy:
  tokenizer:
    chat_template: examples/prompts/smollm2_tools.jinja
  megatron_cfg:
    optimizer:
      lr: 7e-5  # the weights are large, and smaller steps take long to change their bfloat16 values
      adam_beta1: 0  # with momentum, the policy goes on changing once every answer is right, until it only calls
    scheduler:
      lr_decay_style: linear  # at the full rate, one late update can undo all that was learned
      lr_decay_iters: ${grpo.max_num_steps}
  sequence_packing:
    train_mb_tokens: 8192
    logprob_mb_tokens: 8192
  generation:
    max_new_tokens: 64
data:
  train:
    dataset_name: Products
    split_validation_size: 0.002
env:
  agent:
    function: nemo_rl.agents.toy.use_the_calculator
    reward: nemo_rl.environments.calculator.stated_result
    max_calls: 2
    num_workers: 4
checkpointing:
  checkpoint_dir: results/grpo-smollm2-135m-1n1g-megatron-calculator
  save_optimizer: false
logger:
  log_dir: logs/grpo-smollm2-135m-1n1g-megatron-calculator
