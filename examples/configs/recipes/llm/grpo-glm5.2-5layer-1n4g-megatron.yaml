# A smoke test on 4 GPUs with the first 5 layers of the real GLM-5.2 (3 dense, 2 with experts; 23B parameters).
# They write nonsense, so the reward is synthetic. Responses run past index_topk.
# Largest hardware it has run on: none.
defaults: ../../grpo_math_1B.yaml
grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 4
  max_num_steps: 5
  val_period: 0
loss_fn:
  reference_policy_kl_penalty: 0
  use_importance_sampling_correction: true
policy:
  model_name: zai-org/GLM-5.2
  hf_config_overrides:
    num_hidden_layers: 5
    num_nextn_predict_layers: 0
  max_total_sequence_length: 3072
  train_global_batch_size: 16
  train_micro_batch_size: 1
  megatron_cfg:
    tensor_model_parallel_size: 4
    expert_model_parallel_size: 4
    activation_checkpointing: true
    optimizer:
      lr: 1e-6
      optimizer_cpu_offload: true
      optimizer_offload_fraction: 1
  generation:
    vllm_cfg:
      tensor_parallel_size: 4
      expert_parallel_size: 4
      gpu_memory_utilization: 0.4
      enforce_eager: true
data:
  train:
    dataset_name: GSM8K
    split_validation_size: 0
    env_name: synthetic
env:
  synthetic:
    reward: nemo_rl.environments.toy.coin_flip
    num_workers: 1
checkpointing:
  checkpoint_dir: results/grpo-glm5.2-5layer-1n4g-megatron
logger:
  log_dir: logs/grpo-glm5.2-5layer-1n4g-megatron
cluster:
  gpus_per_node: 4
