# GLM-4.7-Flash (30B) learns from GLM-5.2 (744B) on 64 H100s, by the reverse KL on the teacher's 64 likeliest tokens.
# Largest hardware it has run on: none. Its kinds of parallelism have run on CPU ranks, on tiny models. The two real
# tokenizers have not been compared; `nemo-rl check --data` does that.
defaults: ../../grpo_math_1B.yaml
grpo:
  num_prompts_per_step: 128
  num_generations_per_prompt: 4
  max_num_steps: 100
  adv_estimator:
    name: opd
loss_fn:
  reference_policy_kl_penalty: 0
policy:
  model_name: zai-org/GLM-4.7-Flash
  max_total_sequence_length: 4096
  train_micro_batch_size: 2
  megatron_cfg:
    tensor_model_parallel_size: 2
    expert_model_parallel_size: 8
    activation_checkpointing: true
    optimizer:
      lr: 2e-6
  generation:
    vllm_cfg:
      tensor_parallel_size: 4
on_policy_distillation:
  enabled: true
  teacher_model_by_agent_name:
    math: zai-org/GLM-5.2
  default_teacher_cfg:
    tensor_model_parallel_size: 8
    expert_model_parallel_size: 64
  kl_over: top_k
checkpointing:
  checkpoint_dir: results/distillation-glm4.7-flash-8n8g-megatron
logger:
  log_dir: logs/distillation-glm4.7-flash-8n8g-megatron
cluster:
  num_nodes: 8
  gpus_per_node: 8
