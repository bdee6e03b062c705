"""Qwen3-Next, and the text model of Qwen3.5 and 3.6: Gated DeltaNet in most layers, and gated attention in the rest."""

from nemo_rl.config.schema.engines import EngineType
from nemo_rl.models.architecture import Architecture, DeltaNet, Experts
from nemo_rl.models.hf_config import HfConfig, read_decoder
from nemo_rl.models.llama import read_grouped_attention
from nemo_rl.models.qwen import read_softmax_experts


def dense(config: HfConfig, engine: EngineType) -> Architecture:
    return _decoder(config, None)


def moe(config: HfConfig, engine: EngineType) -> Architecture:
    config.require(norm_topk_prob=True)
    shared_size = config.size("shared_expert_intermediate_size")
    return _decoder(config, read_softmax_experts(config, normalize=True, shared_size=shared_size))


def qwen3_next(config: HfConfig, engine: EngineType) -> Architecture:
    config.require(use_sliding_window=False)
    normalize = config.fixed("norm_topk_prob", bool(config.get("norm_topk_prob", True)))
    shared_size = config.size("shared_expert_intermediate_size")
    return _decoder(config, read_softmax_experts(config, normalize, shared_size), by_head=True)


def _decoder(config: HfConfig, experts: Experts | None, by_head: bool = False) -> Architecture:
    config.require(attention_bias=False, attn_output_gate=True)
    if config.get("output_gate_type") != "swish":  # another name for it
        config.require(output_gate_type="silu")
    config.values.pop("mtp_num_hidden_layers", None)  # that layer is not read
    attention = read_grouped_attention(config, head_dim=256, rotary_fraction=0.25, qk_norm=True, gated=True)
    hybrid = attention | {"linear_attention": _delta_net(config, by_head), "centred_norms": True}
    return read_decoder(config, 1e-6, experts=experts, **hybrid)


def _delta_net(config: HfConfig, by_head: bool) -> DeltaNet:
    interval = config.size("full_attention_interval", 4)
    layers = config.layers_of("layer_types", ["linear_attention", "full_attention"], lambda n: (n + 1) % interval > 0)
    names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    key_heads, value_heads, key_dim, value_dim, kernel = (config.size(f"linear_{name}") for name in names)
    if value_heads % key_heads:
        raise config.error("linear_num_key_heads", f"{key_heads} key heads do not divide {value_heads} value heads.")
    return DeltaNet(key_heads, value_heads, key_dim, value_dim, kernel, layers, by_head)
