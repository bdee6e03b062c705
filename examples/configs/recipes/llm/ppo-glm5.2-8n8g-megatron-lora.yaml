# PPO with LoRA on GLM-5.2 for GSM8K, on 64 H200s, colocated. Check it with `--gpu h200`.
# Its critic is an adapter and a head on the policy's base, so it fits where the GRPO recipe does.
# Largest hardware it has run on: none.
defaults: grpo-glm5.2-8n8g-megatron-lora.yaml
grpo: null
ppo:
  num_prompts_per_step: 128
  max_num_steps: 60
  policy_training_start_step: 10
  adv_estimator:
    gae_lambda_value: 1
    length_adaptive_alpha: 0.05
value:
  megatron_cfg:
    optimizer:
      lr: 5e-5
checkpointing:
  checkpoint_dir: results/ppo-glm5.2-8n8g-megatron-lora
logger:
  log_dir: logs/ppo-glm5.2-8n8g-megatron-lora
