# LoRA on GLM-5.2 with FP8 rollouts, which halve the engines' weights, on 64 H200s. The dense layers stay in bfloat16.
# Largest hardware it has run on: none. Its kinds of parallelism have run on CPU ranks, on a tiny model.
defaults: dapo-glm5.2-8n8g-megatron-lora.yaml
policy:
  generation:
    vllm_cfg:
      precision: fp8
      tensor_parallel_size: 16  # at 32, a shard would hold half a block
      expert_parallel_size: 16
      num_first_layers_in_bf16: 3
checkpointing:
  checkpoint_dir: results/dapo-glm5.2-8n8g-megatron-lora-fp8
logger:
  log_dir: logs/dapo-glm5.2-8n8g-megatron-lora-fp8
