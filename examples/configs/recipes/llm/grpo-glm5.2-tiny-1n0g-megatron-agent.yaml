# The tiny GLM-5.2 is called by an agent that uses the openai SDK. It learns to ask for a secret letter and to repeat it.
# Without reading the reply, it would earn 0.25.
# Largest hardware it has run on: 2 CPU cores.
defaults: grpo-glm5.2-tiny-1n0g-megatron.yaml
grpo:
  num_prompts_per_step: 8
  max_val_samples: 64
policy:
  generation:
    max_new_tokens: 1
data:
  train:
    dataset_name: SecretLetter
env:
  agent:
    function: nemo_rl.agents.toy.ask_for_the_secret
    num_workers: 1
logger:
  log_dir: logs/grpo-glm5.2-tiny-1n0g-megatron-agent
