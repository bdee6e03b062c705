# LoRA on GLM-5.2 with a calculator, on 64 H200s: half GSM8K, and half long products.
# Largest hardware it has run on: none. The calculator has answered scripted calls, and no model's.
defaults: grpo-glm5.2-8n8g-megatron-lora.yaml
grpo:
  max_rollout_turns: 6
policy:
  max_total_sequence_length: 4096
  generation:
    max_new_tokens: 1024
data:
  train:
    - {dataset_name: GSM8K, weight: 1, split_validation_size: 0.02}
    - {dataset_name: Products, weight: 1, split_validation_size: 0.002, env_name: products}
env:
  math:
    tools: [nemo_rl.environments.calculator.calculate]
  products:
    reward: nemo_rl.environments.toy.last_integer
    tools: [nemo_rl.environments.calculator.calculate]
checkpointing:
  checkpoint_dir: results/grpo-glm5.2-8n8g-megatron-lora-calculator
logger:
  log_dir: logs/grpo-glm5.2-8n8g-megatron-lora-calculator
