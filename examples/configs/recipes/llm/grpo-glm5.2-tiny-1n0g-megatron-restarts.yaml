# The tiny GLM-5.2 on two ranks and two engines, set to go on when any of them is killed or frozen.
# Largest hardware it has run on: 2 CPU cores.
defaults: grpo-glm5.2-tiny-1n0g-megatron-async.yaml
grpo:
  max_num_steps: 200
policy:
  generation:
    cpu_replicas: 2
env:
  letters:
    num_workers: 2
    timeout_s: 5
    retries: 1
checkpointing:
  enabled: true
  checkpoint_dir: results/grpo-glm5.2-tiny-1n0g-megatron-restarts
  save_period: 5
logger:
  log_dir: logs/grpo-glm5.2-tiny-1n0g-megatron-restarts
cluster:
  cpu_ranks: 2
  heartbeat_timeout_s: 10
  max_engine_restarts: 20
  max_policy_restarts: 20
