# The tiny GLM-5.2 learns to repeat the letters that an OpenEnv server shows. Start the server first:
#   uv run --extra openenv examples/custom/openenv_server.py 8000
# Largest hardware it has run on: 2 CPU cores.
defaults: grpo-glm5.2-tiny-1n0g-megatron.yaml
grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 30
  val_period: 0
policy:
  generation:
    max_new_tokens: 1
data:
  train:
    dataset_name: Seeds
env:
  agent:
    function: nemo_rl.agents.openenv.play
    options:
      url: http://127.0.0.1:8000
    max_agents: 64  # the server's sessions
    solved_threshold: 1
    num_workers: 1
logger:
  log_dir: logs/grpo-glm5.2-tiny-1n0g-megatron-openenv
