# The short tiny GLM with a CPU rank on each of two nodes: a test of a Slurm cluster that costs no GPU time.
# Largest hardware it has run on: two Slurm nodes on one machine with 2 CPU cores.
defaults: grpo-glm5.2-tiny-1n0g-megatron-short.yaml
grpo:
  max_num_steps: 12
  val_period: 0
logger:
  log_dir: logs/grpo-glm5.2-tiny-2n0g-megatron-short
cluster:
  num_nodes: 2
  cpu_ranks: 2
