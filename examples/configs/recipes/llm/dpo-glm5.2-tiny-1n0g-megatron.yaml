# A random, tiny GLM-5.2 learns by DPO to prefer the commonest letter to another. It needs no download.
# Largest hardware it has run on: one H200, for four steps.
defaults: sft-glm5.2-tiny-1n0g-megatron.yaml
sft: null
dpo:
  max_num_steps: 40
  val_period: 20
  val_at_start: true
  val_at_end: true
  reference_policy_kl_penalty: 0.2
  sft_loss_weight: 0.1
checkpointing:
  checkpoint_dir: results/dpo-glm5.2-tiny-1n0g-megatron
logger:
  log_dir: logs/dpo-glm5.2-tiny-1n0g-megatron
