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

PUBLISHED: dict[str, dict[str, Any]] = {
    "zai-org/GLM-5": _GLM_5,
    "zai-org/GLM-5.1": _GLM_5,
    "zai-org/GLM-5.2": _GLM_5 | {
        "index_topk_freq": 4, "index_skip_topk_offset": 3, "max_position_embeddings": 1_048_576, "rope_theta": 8e6,
    },
    "zai-org/GLM-4.7-Flash": _GLM | {
        "model_type": "glm4_moe_lite", "num_hidden_layers": 47, "hidden_size": 2048, "intermediate_size": 10_240,
        "num_attention_heads": 20, "q_lora_rank": 768, "first_k_dense_replace": 1, "n_routed_experts": 64,
        "num_experts_per_tok": 4, "moe_intermediate_size": 1536,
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
