"""The text model of GLM-5.3-Flash.

It has Kimi Delta Attention in most layers, and in the rest sparse latent attention without positions, whose indexer
selects pools of keys. Hyper-connections take the place of residuals.
"""

from dataclasses import replace

from nemo_rl.config.schema.engines import EngineType
from nemo_rl.models.architecture import (
    Activation,
    Architecture,
    HyperConnections,
    Indexer,
    KimiDelta,
    LatentAttention,
    Rope,
)
from nemo_rl.models.deepseek import mtp_layers, read_sigmoid_routing
from nemo_rl.models.glm import indexer_type
from nemo_rl.models.hf_config import HfConfig, read_decoder

_DEFAULTS = {
    "linear_num_heads": 64, "linear_head_dim": 128, "linear_conv_kernel_dim": 4, "linear_lower_bound": -5.0,
    "hc_mult": 4, "hc_sinkhorn_iters": 20, "index_kpool": 16, "swiglu_limit": 10.0,
}  # fmt: skip
_OLD_KEYS = {
    "num_heads": "linear_num_heads", "head_dim": "linear_head_dim", "gate_lower_bound": "linear_lower_bound",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}  # fmt: skip


def flash(config: HfConfig, engine: EngineType) -> Architecture:
    config.defaults(**_DEFAULTS)
    needed = {"mhc": True, "mla_use_nope": True, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}  # by vLLM
    config.require(**needed, qk_rope_head_dim=0, attention_bias=False, index_kpool_always_select_tail=True)
    config.require(rms_norm_eps=1e-5, tie_word_embeddings=False)  # vLLM has both built in
    config.values |= needed | {"model_type": "glm5_next"}  # whose class in transformers reads a flat config too
    kinds = ["linear_attention", "indexed_attention", "full_attention"]  # the last two are the same
    recurrent = config.layers_of("layer_types", kinds, lambda layer: layer % 4 < 3)
    dense = config.layers_of("mlp_layer_types", ["dense", "sparse"], lambda layer: layer < 3)
    experts = read_sigmoid_routing(config, config.all_layers - dense, default_scale=2.5)
    return read_decoder(
        config,
        1e-5,
        attention=_attention(config, config.all_layers - recurrent),
        rope=Rope(theta=1, dim=0),
        linear_attention=_kimi_delta(config, recurrent),
        experts=replace(experts, shared_size=experts.size * config.size("n_shared_experts", 1)),
        activation=Activation(limit=config.number("swiglu_limit", 10)),
        hyper_connections=HyperConnections(
            config.size("hc_mult", least=2), config.size("hc_sinkhorn_iters"), config.number("hc_eps", 1e-6)
        ),
        unread_mtp_layers=mtp_layers(config),
    )


def _attention(config: HfConfig, layers: frozenset[int]) -> LatentAttention:
    kinds = config.per_layer("indexer_types", ["full", "shared"], lambda layer: indexer_type(config, layer))
    if any(kinds[layer] == "shared" for layer in layers):
        raise config.lacks("indexer_types", "a layer shares another's index, which this family does not implement.")
    names = ("index_n_heads", "index_head_dim", "index_topk", "index_kpool")
    index_heads, index_dim, top_k, pool = map(config.size, names)
    if pool < 2 or top_k % pool:
        raise config.error("index_kpool", f"index_kpool is {pool}, and should be a divisor of {top_k} from 2.")
    names = ("num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim")
    heads, q_rank, kv_rank, nope_dim = map(config.size, names)
    config.fixed("num_key_value_heads", heads)
    indexer = Indexer(index_heads, index_dim, top_k, layers, pool=pool)
    return LatentAttention(heads, q_rank, kv_rank, nope_dim, 0, config.size("v_head_dim"), 1e-5, indexer)


def _kimi_delta(config: HfConfig, layers: frozenset[int]) -> KimiDelta:
    if not isinstance(old := config.values.pop("linear_attn_config", None) or {}, dict):
        raise config.error("linear_attn_config", "linear_attn_config should be a mapping.")
    given = {new: old[name] for name, new in _OLD_KEYS.items() if name in old and new not in config.overrides}
    config.values |= given
    if old and old.get("safe_gate", True) and config.get("linear_lower_bound") is None:
        config.fixed("linear_lower_bound", _DEFAULTS["linear_lower_bound"])
    if type(bound := config.get("linear_lower_bound")) not in (int, float) or not -5 <= bound < 0:
        raise config.lacks("linear_lower_bound", f"linear_lower_bound is {bound}, and the kernels need -5 to below 0.")
    heads, dim, kernel = (config.size(f"linear_{name}") for name in ("num_heads", "head_dim", "conv_kernel_dim"))
    return KimiDelta(heads, heads, dim, dim, kernel, layers, config.fixed("linear_lower_bound", float(bound)))
