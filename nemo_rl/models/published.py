"""The sizes of the shipped recipes' models, so that checking needs no network. Training reads the real file."""

from typing import Any

_GLM = {
    "vocab_size": 154_880, "max_position_embeddings": 202_752, "kv_lora_rank": 512, "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64, "v_head_dim": 256, "num_nextn_predict_layers": 1, "rope_theta": 1e6,
    "eos_token_id": [154_820, 154_827, 154_829],
}  # fmt: skip
_GLM_5 = _GLM | {
    "model_type": "glm_moe_dsa", "num_hidden_layers": 78, "hidden_size": 6144, "intermediate_size": 12_288,
    "num_attention_heads": 64, "q_lora_rank": 2048, "first_k_dense_replace": 3, "n_routed_experts": 256,
    "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "index_n_heads": 32, "index_head_dim": 128,
    "index_topk": 2048,
}  # fmt: skip
_GLM_5_2 = _GLM_5 | {
    "index_topk_freq": 4, "index_skip_topk_offset": 3, "max_position_embeddings": 1_048_576, "rope_theta": 8e6,
}  # fmt: skip
_DEEPSEEK = {
    "model_type": "deepseek_v3", "num_hidden_layers": 61, "hidden_size": 7168, "intermediate_size": 18_432,
    "num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 3, "n_routed_experts": 256,
    "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "num_nextn_predict_layers": 1, "vocab_size": 129_280,
    "max_position_embeddings": 163_840, "eos_token_id": 1,
}  # fmt: skip
_YARN = {"type": "yarn", "original_max_position_embeddings": 4096, "mscale": 1, "mscale_all_dim": 1}
_KIMI = _DEEPSEEK | {
    "num_attention_heads": 64, "first_k_dense_replace": 1, "n_routed_experts": 384, "n_group": 1, "topk_group": 1,
    "routed_scaling_factor": 2.827, "num_nextn_predict_layers": 0, "vocab_size": 163_840, "rope_theta": 5e4,
    "max_position_embeddings": 131_072, "eos_token_id": 163_585,
}  # fmt: skip
_QWEN_3_5 = {
    "num_attention_heads": 16, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "vocab_size": 248_320, "rope_theta": 1e7,
    "max_position_embeddings": 262_144, "eos_token_id": 248_044,
}  # fmt: skip
_NEMOTRON = {
    "model_type": "nemotron_h", "vocab_size": 131_072, "head_dim": 128, "n_groups": 8, "ssm_state_size": 128,
}  # fmt: skip
_GEMMA_3 = {"model_type": "gemma3_text", "eos_token_id": [1, 106]}

# The other models are published in bfloat16.
PUBLISHED_FORMS = {
    "deepseek-ai/DeepSeek-V3": "fp8", "deepseek-ai/DeepSeek-V3.2": "fp8", "moonshotai/Kimi-K2-Instruct": "fp8",
    "moonshotai/Kimi-K2.5": "int4", "openai/gpt-oss-20b": "mxfp4", "zai-org/GLM-5.2-FP8": "fp8",
    "MiniMaxAI/MiniMax-M2": "fp8",
}  # fmt: skip

PUBLISHED: dict[str, dict[str, Any]] = {
    "zai-org/GLM-5": _GLM_5,
    "zai-org/GLM-5.1": _GLM_5,
    "zai-org/GLM-5.2": _GLM_5_2,
    "zai-org/GLM-5.2-FP8": _GLM_5_2,
    "zai-org/GLM-5.3": _GLM_5_2,  # vLLM gives it the same experts and hidden size; the rest is assumed
    "zai-org/GLM-5.3-Flash": {
        "model_type": "glm5_next_text", "num_hidden_layers": 45, "hidden_size": 4096, "intermediate_size": 12_288,
        "num_attention_heads": 64, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 256, "v_head_dim": 256,
        "n_routed_experts": 288, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "index_n_heads": 32,
        "index_head_dim": 128, "index_topk": 2048, "vocab_size": 154_880, "max_position_embeddings": 1_048_576,
        "eos_token_id": _GLM["eos_token_id"],
    },
    "zai-org/GLM-4.7-Flash": _GLM | {
        "model_type": "glm4_moe_lite", "num_hidden_layers": 47, "hidden_size": 2048, "intermediate_size": 10_240,
        "num_attention_heads": 20, "q_lora_rank": 768, "first_k_dense_replace": 1, "n_routed_experts": 64,
        "num_experts_per_tok": 4, "moe_intermediate_size": 1536,
    },
    "zai-org/GLM-4.5-Air": {
        "model_type": "glm4_moe", "num_hidden_layers": 46, "hidden_size": 4096, "intermediate_size": 10_944,
        "num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128, "attention_bias": True,
        "first_k_dense_replace": 1, "n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408,
        "num_nextn_predict_layers": 1, "vocab_size": 151_552, "max_position_embeddings": 131_072, "rope_theta": 1e6,
        "eos_token_id": [151_329, 151_336, 151_338],
    },
    "deepseek-ai/DeepSeek-V3": _DEEPSEEK | {"rope_scaling": _YARN | {"factor": 40}},
    "deepseek-ai/DeepSeek-V3.2": _DEEPSEEK | {
        "model_type": "deepseek_v32", "rope_scaling": _YARN | {"factor": 40}, "index_n_heads": 64,
        "index_head_dim": 128, "index_topk": 2048,
    },
    "moonshotai/Kimi-K2-Instruct": _KIMI | {"rope_scaling": _YARN | {"factor": 32, "beta_fast": 1}},
    "moonshotai/Kimi-K2.5": _KIMI | {"rope_scaling": _YARN | {"factor": 64}, "rms_norm_eps": 1e-5},
    "moonshotai/Moonlight-16B-A3B-Instruct": _KIMI | {
        "num_hidden_layers": 27, "hidden_size": 2048, "intermediate_size": 11_264, "num_attention_heads": 16,
        "q_lora_rank": None, "n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408,
        "n_shared_experts": 2, "routed_scaling_factor": 2.446, "rms_norm_eps": 1e-5, "max_position_embeddings": 8192,
        "eos_token_id": 163_586,
    },
    "allenai/OLMo-2-1124-7B-Instruct": {
        "model_type": "olmo2", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 11_008,
        "num_attention_heads": 32, "vocab_size": 100_352, "max_position_embeddings": 4096, "rope_theta": 5e5,
        "rms_norm_eps": 1e-6, "eos_token_id": 100_257,
    },
    "openai/gpt-oss-20b": {
        "model_type": "gpt_oss", "num_hidden_layers": 24, "hidden_size": 2880, "intermediate_size": 2880,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128,
        "num_local_experts": 32, "num_experts_per_tok": 4, "vocab_size": 201_088, "max_position_embeddings": 131_072,
        "rope_theta": 1.5e5, "eos_token_id": 200_002,
        "rope_scaling": {"type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False},
    },
    "Qwen/Qwen3.5-9B": _QWEN_3_5 | {
        "model_type": "qwen3_5_text", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 12_288,
        "num_key_value_heads": 4, "head_dim": 256,
    },
    "Qwen/Qwen3.5-35B-A3B": _QWEN_3_5 | {
        "model_type": "qwen3_5_moe_text", "num_hidden_layers": 40, "hidden_size": 2048, "num_key_value_heads": 2,
        "head_dim": 256, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "Qwen/Qwen3-Next-80B-A3B-Instruct": _QWEN_3_5 | {
        "model_type": "qwen3_next", "num_hidden_layers": 48, "hidden_size": 2048, "num_key_value_heads": 2,
        "head_dim": 256, "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512, "vocab_size": 151_936, "eos_token_id": 151_645,
    },
    "MiniMaxAI/MiniMax-M2": {
        "model_type": "minimax_m2", "num_hidden_layers": 62, "hidden_size": 3072, "intermediate_size": 1536,
        "num_attention_heads": 48, "num_key_value_heads": 8, "rotary_dim": 64, "num_local_experts": 256,
        "num_experts_per_tok": 8, "vocab_size": 200_064, "max_position_embeddings": 196_608, "eos_token_id": 200_020,
    },
    "google/gemma-3-1b-it": _GEMMA_3 | {
        "num_hidden_layers": 26, "hidden_size": 1152, "intermediate_size": 6912, "num_attention_heads": 4,
        "num_key_value_heads": 1, "sliding_window": 512, "vocab_size": 262_144, "max_position_embeddings": 32_768,
    },
    "google/gemma-3-27b-it": _GEMMA_3 | {
        "num_hidden_layers": 62, "hidden_size": 5376, "intermediate_size": 21_504, "num_attention_heads": 32,
        "num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168, "sliding_window": 1024,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": _NEMOTRON | {
        "hybrid_override_pattern": "MEMEM*" + "EMEMEM*" * 4 + "EMEMEMEM*EMEMEMEME", "hidden_size": 2688,
        "num_attention_heads": 32, "num_key_value_heads": 2, "mamba_num_heads": 64, "n_routed_experts": 128,
        "num_experts_per_tok": 6, "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5, "max_position_embeddings": 262_144, "eos_token_id": 2,
    },
    "Qwen/Qwen3-30B-A3B": {
        "model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32,
        "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "norm_topk_prob": True, "vocab_size": 151_936, "rope_theta": 1e6,
        "max_position_embeddings": 40_960, "eos_token_id": 151_645,
    },
    "Qwen/Qwen2.5-1.5B": {
        "model_type": "qwen2", "num_hidden_layers": 28, "hidden_size": 1536, "intermediate_size": 8960,
        "num_attention_heads": 12, "num_key_value_heads": 2, "vocab_size": 151_936, "tie_word_embeddings": True,
        "max_position_embeddings": 131_072, "rope_theta": 1e6, "eos_token_id": 151_643,
    },
    "HuggingFaceTB/SmolLM2-135M-Instruct": {
        "model_type": "llama", "num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536,
        "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49_152, "tie_word_embeddings": True,
        "max_position_embeddings": 8192, "rope_theta": 1e5, "rms_norm_eps": 1e-5, "initializer_range": 1 / 24,
        "eos_token_id": 2,
    },
}  # fmt: skip
