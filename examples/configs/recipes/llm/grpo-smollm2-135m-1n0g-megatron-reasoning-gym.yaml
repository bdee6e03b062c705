# SmolLM2 trains on two of reasoning-gym's tasks, on a laptop. It has not shown learning in its ten steps.
# It needs `uv sync --extra reasoning-gym`.
# Largest hardware it has run on: 2 CPU cores.
defaults: grpo-smollm2-135m-1n0g-megatron.yaml
grpo:
  max_val_samples: 32
policy:
  generation:
    max_new_tokens: 4
data:
  _override_: true
  default:
    dataset_name: ReasoningGym
    size: 200
    split_validation_size: 0.2
    # The model is too small to follow the usual request for <answer> tags, so examples show it a bare answer.
    prompt_template: "{}"
    num_shots: 2
    env_name: gym
  train:
    - task: chain_sum
      task_options: {min_terms: 2, max_terms: 2, min_digits: 1, max_digits: 2}
      weight: 3
    - task: gcd
      task_options: {max_value: 30}
      weight: 1
env:
  gym:
    reward: nemo_rl.environments.reasoning_gym.score_answer
    num_workers: 1
checkpointing:
  checkpoint_dir: results/grpo-smollm2-135m-1n0g-megatron-reasoning-gym
logger:
  log_dir: logs/grpo-smollm2-135m-1n0g-megatron-reasoning-gym
