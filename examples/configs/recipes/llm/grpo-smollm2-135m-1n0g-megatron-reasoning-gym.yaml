# SmolLM2 learns one of reasoning-gym's tasks, on a laptop: to name the person whom a question asks about.
# It needs `uv sync --extra reasoning-gym`.
# Largest hardware it has run on: 2 CPU cores.
defaults: grpo-smollm2-135m-1n0g-megatron.yaml
grpo:
  max_val_samples: 48
policy:
  generation:
    max_new_tokens: 6
data:
  _override_: true
  train:
    dataset_name: ReasoningGym
    task: needle_haystack
    task_options: {min_num_statements: 2, max_num_statements: 3}
    size: 200
    split_validation_size: 0.25
    # The model is too small to follow the usual request for <answer> tags, so an example shows it a bare answer.
    system_prompt: Answer with one word.
    prompt_template: "{}"
    num_shots: 1
    env_name: gym
env:
  gym:
    reward: nemo_rl.environments.reasoning_gym.score_answer
    num_workers: 1
checkpointing:
  checkpoint_dir: results/grpo-smollm2-135m-1n0g-megatron-reasoning-gym
logger:
  log_dir: logs/grpo-smollm2-135m-1n0g-megatron-reasoning-gym
