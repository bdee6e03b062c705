# A random, tiny GLM-5.2 becomes a reward model that scores the commonest letter above another. It needs no download.
# Largest hardware it has run on: one H200, for four steps.
defaults: sft-glm5.2-tiny-1n0g-megatron.yaml
sft: null
rm:
  max_num_steps: 100
  val_period: 20
  val_at_start: true
  val_at_end: true
checkpointing:
  checkpoint_dir: results/rm-glm5.2-tiny-1n0g-megatron
logger:
  log_dir: logs/rm-glm5.2-tiny-1n0g-megatron
