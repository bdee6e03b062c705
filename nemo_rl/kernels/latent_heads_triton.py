"""`keys_and_values` in one pass each way. torch joins strided tensors at a fifth of the memory's speed."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.tiles_triton import padded

_HEADS_AT_ONCE = tl.constexpr(8)


@triton.jit
def _join_keys(Expanded, Rope, Key, HEADS: tl.constexpr, NOPE: tl.constexpr, ROPE: tl.constexpr,
               VALUE: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    rope = tl.load(Rope + row * ROPE + columns - NOPE, (columns >= NOPE) & (columns < NOPE + ROPE))
    for start in range(0, HEADS, _HEADS_AT_ONCE):
        heads = start + tl.arange(0, _HEADS_AT_ONCE)[:, None]
        at, inside = row * HEADS + heads, heads < HEADS
        key = tl.where(
            columns < NOPE, tl.load(Expanded + at * (NOPE + VALUE) + columns, inside & (columns < NOPE)), rope
        )
        tl.store(Key + at * (NOPE + ROPE) + columns, key, inside & (columns < NOPE + ROPE))


@triton.jit
def _join_gradients(DKey, DValue, DExpanded, DRope, HEADS: tl.constexpr, NOPE: tl.constexpr, ROPE: tl.constexpr,
                    VALUE: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    summed = tl.zeros([_HEADS_AT_ONCE, BLOCK], tl.float32)
    for start in range(0, HEADS, _HEADS_AT_ONCE):
        heads = start + tl.arange(0, _HEADS_AT_ONCE)[:, None]
        at, inside = row * HEADS + heads, heads < HEADS
        d_key = tl.load(DKey + at * (NOPE + ROPE) + columns, inside & (columns < NOPE + ROPE), 0.0)
        d_value = tl.load(DValue + at * VALUE + columns, inside & (columns < VALUE))
        tl.store(DExpanded + at * (NOPE + VALUE) + columns, d_key, inside & (columns < NOPE))
        tl.store(DExpanded + at * (NOPE + VALUE) + NOPE + columns, d_value, inside & (columns < VALUE))
        summed += d_key.to(tl.float32)
    is_rope = (columns >= NOPE) & (columns < NOPE + ROPE)
    tl.store(DRope + row * ROPE + columns - NOPE, tl.sum(summed, 0, keep_dims=True), is_rope)


class _KeysAndValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, expanded: Tensor, k_rope: Tensor, nope: int) -> tuple[Tensor, Tensor]:
        (rows, heads, both), rope = expanded.shape, k_rope.shape[1]
        ctx.sizes = heads, nope, rope, both - nope, padded(max(nope + rope, both - nope))
        key = expanded.new_empty(rows, heads, nope + rope)
        _join_keys[rows,](expanded, k_rope, key, *ctx.sizes)
        return key, expanded[..., nope:]

    @staticmethod
    def backward(ctx: Any, d_key: Tensor, d_value: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, (heads, nope, rope, value, _) = len(d_key), ctx.sizes
        d_expanded, d_rope = d_key.new_empty(rows, heads, nope + value), d_key.new_empty(rows, rope)
        _join_gradients[rows,](d_key.contiguous(), d_value.contiguous(), d_expanded, d_rope, *ctx.sizes)
        return d_expanded, d_rope, None


def keys_and_values_fused(expanded: Tensor, k_rope: Tensor, nope: int) -> tuple[Tensor, Tensor]:
    return _KeysAndValues.apply(expanded.contiguous(), k_rope.contiguous(), nope)
