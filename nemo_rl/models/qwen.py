"""Qwen2.5, and Qwen3 with and without experts."""

from dataclasses import replace

from nemo_rl.config.schema.engines import EngineType
from nemo_rl.models.architecture import Architecture, Experts
from nemo_rl.models.hf_config import HfConfig, read_decoder
from nemo_rl.models.llama import read_grouped_attention


def qwen2(config: HfConfig, engine: EngineType) -> Architecture:
    config.require(use_sliding_window=False)
    config.per_layer("layer_types", ["full_attention"], lambda layer: "full_attention")
    return read_decoder(config, 1e-6, **read_grouped_attention(config, qkv_bias=True))


def qwen3(config: HfConfig, engine: EngineType) -> Architecture:
    config.require(use_sliding_window=False, attention_bias=False)
    config.per_layer("layer_types", ["full_attention"], lambda layer: "full_attention")
    return read_decoder(config, 1e-6, **read_grouped_attention(config, head_dim=128, qk_norm=True))


def qwen3_moe(config: HfConfig, engine: EngineType) -> Architecture:
    config.require(use_sliding_window=False, attention_bias=False)
    normalize = config.fixed("norm_topk_prob", bool(config.get("norm_topk_prob", False)))
    experts = read_softmax_experts(config, normalize)
    return read_decoder(config, 1e-6, experts=experts, **read_grouped_attention(config, qk_norm=True))


def read_softmax_experts(config: HfConfig, normalize: bool, shared_size: int = 0) -> Experts:
    """Qwen's MoE: softmax scores, in every layer. A shared expert has a gate."""
    config.require(decoder_sparse_step=1, mlp_only_layers=[])
    if "num_local_experts" in config.values:  # as transformers saves it
        config.values.setdefault("num_experts", config.values.pop("num_local_experts"))
    per_token, size = config.size("num_experts_per_tok"), config.size("moe_intermediate_size")
    count = config.size("num_experts", least=max(per_token, 2))
    experts = Experts(count, per_token, size, config.all_layers, normalize=normalize, softmax=True)
    return replace(experts, shared_size=shared_size, gated_shared=shared_size > 0)
