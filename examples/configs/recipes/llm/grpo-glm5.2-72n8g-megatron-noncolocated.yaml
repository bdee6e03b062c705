# Full training of GLM-5.2 at 131,072 tokens: 64 nodes train with 32 context ranks, and 8 more generate.
# Largest hardware it has run on: none. Its kinds of parallelism have run together on 8 CPU ranks, on a tiny model.
defaults: grpo-glm5.2-64n8g-megatron-6K-colocated.yaml
policy:
  max_total_sequence_length: 131072
  megatron_cfg:
    context_parallel_size: 32
  generation:
    max_new_tokens: 129024
    colocated:
      enabled: false
      resources:
        num_nodes: 8
    vllm_cfg:
      expert_parallel_size: 64
      gpu_memory_utilization: 0.85
checkpointing:
  checkpoint_dir: results/grpo-glm5.2-72n8g-megatron-noncolocated
logger:
  log_dir: logs/grpo-glm5.2-72n8g-megatron-noncolocated
cluster:
  num_nodes: 72
  timeout_s: 14400
