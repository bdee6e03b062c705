"""The tensors of each kind of linear attention, under Hugging Face's names."""

from collections.abc import Iterator
from dataclasses import replace

from nemo_rl.models.architecture import DeltaNet, KimiDelta, LinearAttention
from nemo_rl.models.table import COLUMNS, CONVOLUTION, ROWS, Weight, linear, norm, unquantised, vector


def linear_attention(shape: LinearAttention, hidden: int) -> Iterator[Weight]:
    if isinstance(shape, DeltaNet):
        return _delta_net(shape, hidden)
    return map(unquantised, _kimi_delta(shape, hidden)) if isinstance(shape, KimiDelta) else _mamba(shape, hidden)


def _delta_net(shape: DeltaNet, hidden: int) -> Iterator[Weight]:
    channels, values, heads = sum(shape.widths), shape.widths[2], shape.value_heads
    yield from (vector(f"linear_attn.{name}", heads, ROWS, f"self_attn.{name}") for name in ("dt_bias", "A_log"))
    yield Weight(f"linear_attn.{CONVOLUTION}", (channels, shape.kernel), "self_attn.conv1d", ROWS)
    by_kind = {"qkv": channels, "z": values, "b": heads, "a": heads}
    for name, rows in ({"qkvz": channels + values, "ba": 2 * heads} if shape.by_head else by_kind).items():
        weight = linear(f"linear_attn.in_proj_{name}", rows, hidden, ROWS, fused="self_attn.in_proj")
        yield unquantised(weight) if name in ("b", "a", "ba") else weight
    yield norm("linear_attn.norm", shape.value_dim, "self_attn.norm")
    yield linear("linear_attn.out_proj", hidden, values, COLUMNS, fused="self_attn.out_proj")


def _kimi_delta(shape: KimiDelta, hidden: int) -> Iterator[Weight]:
    """The decay (f) and the output's gate (g) are projected through the size of one head."""
    width, heads = shape.widths[2], shape.value_heads
    yield from (vector("self_attn.dt_bias", width, ROWS), vector("self_attn.A_log", heads, ROWS))
    for name in "qkv":
        yield Weight(f"self_attn.{name}_{CONVOLUTION}", (width, shape.kernel), "self_attn.conv1d", ROWS)
    for name, rows in (("q", width), ("k", width), ("v", width), ("b", heads)):
        yield linear(f"self_attn.{name}_proj", rows, hidden, ROWS, fused="self_attn.in_proj")
    for name in "fg":
        yield linear(f"self_attn.{name}_a_proj", shape.key_dim, hidden, fused="self_attn.down_proj")
    for name in "fg":
        yield linear(f"self_attn.{name}_b_proj", width, shape.key_dim, ROWS)
    yield norm("self_attn.o_norm", shape.value_dim)
    yield linear("self_attn.o_proj", hidden, width, COLUMNS)


def _mamba(shape: LinearAttention, hidden: int) -> Iterator[Weight]:
    channels, values, heads = sum(shape.widths), shape.widths[2], shape.value_heads
    yield from (vector(f"self_attn.{name}", heads, ROWS) for name in ("dt_bias", "A_log"))
    yield Weight("self_attn.D", (heads,), "self_attn.D", ROWS, init="ones")
    yield Weight(f"self_attn.{CONVOLUTION}", (channels, shape.kernel), "self_attn.conv1d", ROWS)
    yield vector("self_attn.conv1d.bias", channels, ROWS, "self_attn.conv1d_bias")
    yield unquantised(linear("self_attn.in_proj", values + channels + heads, hidden, ROWS))
    yield replace(norm("self_attn.norm", values), split=ROWS)
    yield linear("self_attn.out_proj", hidden, values, COLUMNS)
