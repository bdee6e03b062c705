"""MiniMax-M2: norms over all of a token's query or key heads, partial RoPE, and sigmoid routing in every layer."""

from nemo_rl.config.schema.engines import EngineType
from nemo_rl.models.architecture import Architecture, Experts
from nemo_rl.models.hf_config import HfConfig, read_decoder
from nemo_rl.models.llama import read_grouped_attention


def m2(config: HfConfig, engine: EngineType) -> Architecture:
    routing = {"scoring_func": "sigmoid", "use_routing_bias": True}  # only vLLM reads them, and needs them
    config.require(**routing, router_jitter_noise=0, shared_intermediate_size=0, tie_word_embeddings=False)
    config.require(attention_bias=False, use_qk_norm=True, qk_norm_type="per_layer", sliding_window=None)
    config.values |= routing
    if config.get("attn_type_list") not in (None, [1] * len(config.values.pop("attn_type_list", None) or ())):
        raise config.lacks("attn_type_list", "attn_type_list has lightning attention, which is not implemented.")
    config.defaults(head_dim=128, rope_theta=5e6)
    rotary_dim = config.size("rotary_dim", head_dim := config.size("head_dim"))
    parts = read_grouped_attention(config, rotary_fraction=rotary_dim / head_dim, qk_norm=True, norms_span_heads=True)
    config.fixed("rotary_dim", parts["rope"].dim)  # partial_rotary_factor wins, as in both engines
    per_token = config.size("num_experts_per_tok")
    count = config.size("num_local_experts", least=max(per_token, 2))
    experts = Experts(count, per_token, config.size("intermediate_size"), config.all_layers)
    return read_decoder(config, 1e-6, experts=experts, **parts)
