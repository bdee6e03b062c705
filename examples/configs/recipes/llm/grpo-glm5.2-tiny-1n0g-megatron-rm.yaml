# A tiny GLM-5.2 learns from a reward model's scores, and the true reward is only logged. It needs no download.
# As it stands both models are random. docs/reward-models.md trains them first, and names them with
#   policy.model_name=FOLDER env.reward_model.model_name=FOLDER
# Largest hardware it has run on: 2 CPU cores.
defaults: grpo-glm5.2-tiny-1n0g-megatron.yaml
grpo:
  max_num_steps: 10
policy:
  generation:
    max_new_tokens: 1  # the reward model has only seen answers of one letter, and overrates longer ones
data:
  train:
    env_name: reward_model
env:
  reward_model:
    model_name: examples/models/glm5.2-tiny
    random_init: true
    num_workers: 1
    rewards:
      - {function: reward_model}
      - {function: nemo_rl.environments.toy.exact_answer, name: truth, weight: 0}
    solved_by: truth/starts
logger:
  log_dir: logs/grpo-glm5.2-tiny-1n0g-megatron-rm
