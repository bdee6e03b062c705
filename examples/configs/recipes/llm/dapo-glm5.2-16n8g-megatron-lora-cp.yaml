# LoRA on GLM-5.2 for DAPO-Math at 16,384 tokens, with context parallelism, on 128 H200s.
# Largest hardware it has run on: none. Its kinds of parallelism have run on CPU ranks, on a tiny model.
defaults: dapo-glm5.2-8n8g-megatron-lora.yaml
policy:
  max_total_sequence_length: 16384
  train_micro_batch_size: 1
  megatron_cfg:
    context_parallel_size: 2
checkpointing:
  checkpoint_dir: results/dapo-glm5.2-16n8g-megatron-lora-cp
logger:
  log_dir: logs/dapo-glm5.2-16n8g-megatron-lora-cp
cluster:
  num_nodes: 16
