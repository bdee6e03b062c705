# GLM-5.2 becomes a reward model on HelpSteer3, on 64 GPUs. An adapter and the score head are trained.
# Largest hardware it has run on: none. It has never run, and its learning rate is a guess.
defaults: dpo-glm5.2-8n8g-megatron-lora.yaml
dpo: null
rm:
  val_period: 25
  val_batches: 4
  val_at_start: true
  val_at_end: true
policy:
  megatron_cfg:
    optimizer:
      lr: 5e-5
checkpointing:
  checkpoint_dir: results/rm-glm5.2-8n8g-megatron-lora
logger:
  log_dir: logs/rm-glm5.2-8n8g-megatron-lora
