"""Llama, which includes SmolLM2."""

from typing import Any

from nemo_rl.config.schema.engines import EngineType
from nemo_rl.models.architecture import Architecture, GroupedAttention
from nemo_rl.models.hf_config import HfConfig, read_decoder
from nemo_rl.models.rope import read_rope


def llama(config: HfConfig, engine: EngineType) -> Architecture:
    config.require(attention_bias=False)
    return read_decoder(config, 1e-6, **read_grouped_attention(config))


def read_grouped_attention(
    config: HfConfig, head_dim: int | None = None, rotary_fraction: float | None = None, **features: Any
) -> dict[str, Any]:
    """The attention and its RoPE, as arguments for `read_decoder`. `features` are fields of `GroupedAttention`."""
    attention = read_heads(config, head_dim, **features)
    return {"attention": attention, "rope": read_rope(config, attention.head_dim, fraction=rotary_fraction)}


def read_heads(config: HfConfig, head_dim: int | None = None, **features: Any) -> GroupedAttention:
    heads = config.size("num_attention_heads")
    kv_heads = config.fixed("num_key_value_heads", config.size("num_key_value_heads", heads))
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"{kv_heads} key-value heads do not divide {heads} heads.")
    head_dim = config.size("head_dim", head_dim or config.size("hidden_size") // heads)
    return GroupedAttention(heads, kv_heads, head_dim, **features)
