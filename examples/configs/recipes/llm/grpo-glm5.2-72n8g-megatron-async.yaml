# GLM-5.2 at 131,072 tokens, with its 8 generating nodes a step ahead of the 64 that train.
# Like any recipe that saves checkpoints, it replaces lost engines and resumes after a lost rank.
# Largest hardware it has run on: none. Asynchronous rollouts have run on CPU ranks, on a tiny model.
defaults: grpo-glm5.2-72n8g-megatron-noncolocated.yaml
grpo:
  async_grpo:
    enabled: true
    in_flight_weight_updates: true
checkpointing:
  checkpoint_dir: results/grpo-glm5.2-72n8g-megatron-async
logger:
  log_dir: logs/grpo-glm5.2-72n8g-megatron-async
