"""Nemotron-H, Nano 2 and Nemotron 3. A layer is one block: Mamba-2, attention without positions, an MLP or an MoE."""

import math
from dataclasses import replace

from nemo_rl.config.schema.engines import EngineType
from nemo_rl.models.architecture import Activation, Architecture, Experts, Mamba, Rope
from nemo_rl.models.deepseek import read_sigmoid_routing
from nemo_rl.models.hf_config import HfConfig, read_decoder
from nemo_rl.models.llama import read_heads

_KINDS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_OLD_KINDS = {"mamba": "linear_attention", "attention": "full_attention"}
_OLD_KEYS = {
    "mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}  # fmt: skip
_NO_LIMITS = (None, [0, math.inf], [0, {"__float__": "Infinity"}])


def nemotron_h(config: HfConfig, engine: EngineType) -> Architecture:
    config.values |= {new: config.values.pop(old) for old, new in _OLD_KEYS.items() if old in config.values}
    config.require(mlp_hidden_act="relu2", mamba_hidden_act="silu", use_conv_bias=True, residual_in_fp32=False)
    config.require(attention_bias=False, use_bias=False, mamba_proj_bias=False, tie_word_embeddings=False)
    config.require(sliding_window=None, hidden_dropout=0, per_layer_config=None, block_configs=None)
    if config.values.pop("time_step_limit", None) not in _NO_LIMITS:
        raise config.lacks("time_step_limit", "time_step_limit is set, and vLLM's Mamba has no such limit.")
    config.values.pop("num_nextn_predict_layers", None)  # those layers are not read
    layers = _layers_by_kind(config)
    parts = {
        "attention": read_heads(config, head_dim=128),
        "rope": Rope(theta=1, dim=0),
        "linear_attention": _mamba(config, layers["linear_attention"]),
        "experts": _experts(config, layers["moe"]) if layers["moe"] else None,
        "mlp_layers": layers["mlp"] | layers["moe"],
        "activation": Activation("relu2"),
    }
    return replace(read_decoder(config, 1e-5, **parts), norm_eps=config.number("layer_norm_epsilon", 1e-5))


def _layers_by_kind(config: HfConfig) -> dict[str, frozenset[int]]:
    """The list or the older pattern gives the number of layers, which a recipe may lower."""
    pattern = config.get("hybrid_override_pattern")
    if pattern and ("hybrid_override_pattern" in config.overrides or not config.get("layers_block_type")):
        config.values["layers_block_type"] = [_KINDS.get(letter, letter) for letter in str(pattern)]
    config.values.pop("hybrid_override_pattern", None)
    if not isinstance(listed := config.get("layers_block_type"), list):
        raise config.error("layers_block_type", "layers_block_type or hybrid_override_pattern should list the layers.")
    config.values["layers_block_type"] = [_OLD_KINDS.get(str(kind), kind) for kind in listed]
    config.stored = {"num_hidden_layers": len(listed)} | config.stored
    if "num_hidden_layers" not in config.overrides:
        config.fixed("num_hidden_layers", len(listed))
    kinds = config.per_layer("layers_block_type", list(_KINDS.values()), lambda layer: "missing")
    return {kind: frozenset(n for n, own in enumerate(kinds) if own == kind) for kind in _KINDS.values()}


def _mamba(config: HfConfig, layers: frozenset[int]) -> Mamba:
    config.defaults(n_groups=8, mamba_num_heads=128, ssm_state_size=128, mamba_head_dim=64, conv_kernel=4)
    names = ("n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim", "conv_kernel")
    groups, heads, state_size, head_dim, kernel = map(config.size, names)
    if heads % groups:
        raise config.error("n_groups", f"{groups} groups do not divide {heads} Mamba heads.")
    return Mamba(groups, heads, state_size, head_dim, kernel, layers)


def _experts(config: HfConfig, layers: frozenset[int]) -> Experts:
    config.require(n_shared_experts=1)  # with another number, transformers and vLLM disagree on their size
    return replace(
        read_sigmoid_routing(config, layers, default_scale=1),
        shared_size=config.size("moe_shared_expert_intermediate_size"),
        latent_size=config.size("moe_latent_size") if config.get("moe_latent_size") is not None else 0,
    )
