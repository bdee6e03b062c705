"""RoPE, and the copy of the columns around the rotary ones, in one pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.tiles_triton import padded

_HEADS = 16


@triton.jit
def _rotate(
    X, Cos, Sin, Out, row_stride, head_stride, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    START: tl.constexpr, PAIRS: tl.constexpr, PAIRS_WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr, BACK: tl.constexpr,
    GROUP: tl.constexpr,
):  # fmt: skip
    row, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUP + tl.arange(0, GROUP)[:, None]
    source, target = X + row * row_stride + heads.to(tl.int64) * head_stride, Out + (row * HEADS + heads) * DIM
    if DIM > 2 * PAIRS:
        columns = tl.arange(0, WIDTH)[None, :]
        copied = (heads < HEADS) & (columns < DIM) & ((columns < START) | (columns >= START + 2 * PAIRS))
        tl.store(target + columns, tl.load(source + columns, copied), copied)
    pairs = tl.arange(0, PAIRS_WIDTH)[None, :]
    inside = (heads < HEADS) & (pairs < PAIRS)
    cos, sin = tl.load(Cos + row * PAIRS + pairs, pairs < PAIRS), tl.load(Sin + row * PAIRS + pairs, pairs < PAIRS)
    halves = START + pairs, START + PAIRS + pairs
    given = (START + 2 * pairs, START + 2 * pairs + 1) if INTERLEAVED else halves
    if BACK:
        reads, writes, sin = halves, given, -sin
    else:
        reads, writes = given, halves
    a, b = tl.load(source + reads[0], inside), tl.load(source + reads[1], inside)
    tl.store(target + writes[0], a * cos - b * sin, inside)
    tl.store(target + writes[1], b * cos + a * sin, inside)


class _Rotation(torch.autograd.Function):
    """The backward pass is the inverse rotation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, start: int, interleaved: bool, back: bool) -> Tensor:
        ctx.inverse = cos, sin, start, interleaved, not back
        x, out = x if x.stride(2) == 1 else x.contiguous(), x.new_empty(x.shape)
        (rows, heads, dim), pairs = x.shape, cos.shape[2]
        _rotate[rows, triton.cdiv(heads, _HEADS)](
            x, cos, sin, out, *x.stride()[:2], heads, dim, padded(dim), start, pairs, padded(pairs), interleaved, back,
            _HEADS,
        )  # fmt: skip
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotation.apply(gradient, *ctx.inverse), None, None, None, None, None


def rotate_fused(x: Tensor, cos: Tensor, sin: Tensor, start: int, interleaved: bool) -> Tensor:
    return _Rotation.apply(x, cos.contiguous(), sin.contiguous(), start, interleaved, False)
