# An agent that uses the openai SDK asks the tiny GLM-5.2 for the commonest letter, and asks again if it is wrong.
# Largest hardware it has run on: 2 CPU cores.
defaults: grpo-glm5.2-tiny-1n0g-megatron.yaml
grpo:
  num_generations_per_prompt: 8
  max_num_steps: 40
  max_val_samples: 128
policy:
  generation:
    max_new_tokens: 1
env:
  agent:
    function: nemo_rl.agents.toy.ask_twice
    num_workers: 1
logger:
  log_dir: logs/grpo-glm5.2-tiny-1n0g-megatron-agent
