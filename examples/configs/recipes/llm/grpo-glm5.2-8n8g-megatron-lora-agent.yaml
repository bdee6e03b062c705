# LoRA on GLM-5.2 on 64 H200s. An agent that uses the openai SDK gives it a calculator for long products.
# Largest hardware it has run on: none.
defaults: grpo-glm5.2-8n8g-megatron-lora.yaml
policy:
  max_total_sequence_length: 4096
  generation:
    max_new_tokens: 1024
data:
  train:
    dataset_name: Products
    split_validation_size: 0.002
env:
  agent:
    function: nemo_rl.agents.toy.use_the_calculator
    reward: nemo_rl.environments.toy.last_integer
    max_calls: 6
checkpointing:
  checkpoint_dir: results/grpo-glm5.2-8n8g-megatron-lora-agent
logger:
  log_dir: logs/grpo-glm5.2-8n8g-megatron-lora-agent
