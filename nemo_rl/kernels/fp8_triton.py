"""Quantising to FP8, in the layouts that DeepGEMM reads on Hopper: the axis that a product sums over comes last."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.fp8 import LARGEST, LEAST_PEAK
from nemo_rl.models.fp8 import BLOCK

Operand = tuple[Tensor, Tensor]  # values and scales
_BLOCK, _LARGEST, _LEAST_PEAK = map(tl.constexpr, (BLOCK, LARGEST, LEAST_PEAK))


@triton.jit
def _scale(peak):
    """The least power of two that brings `peak` into e4m3's range, and its reciprocal."""
    bits = (tl.maximum(peak, _LEAST_PEAK) * (1.0 / _LARGEST)).to(tl.int32, bitcast=True)
    bits = (bits + 0x7FFFFF) & 0x7F800000
    return bits.to(tl.float32, bitcast=True), (0x7F000000 - bits).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["tokens"])
def _activations(
    X, Factors, Rows, RowScales, Columns, ColumnScales, Experts, Ends, tokens, WIDTH: tl.constexpr, PADDED: tl.constexpr
):
    tile, across = tl.program_id(0) // (PADDED // _BLOCK), tl.program_id(0) % (PADDED // _BLOCK)
    rows = tile.to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    columns = across * _BLOCK + tl.arange(0, _BLOCK)
    padded_tokens = tl.cdiv(tokens, _BLOCK).to(tl.int64) * _BLOCK
    inside = (rows < tokens)[:, None] & (columns < WIDTH)
    x = tl.load(X + rows[:, None] * WIDTH + columns, inside, 0.0).to(tl.float32)
    if Rows is not None:
        factors = 1.0 if Factors is None else tl.load(Factors + rows, rows < tokens, 1.0)
        scales, inverses = _scale(tl.max(tl.abs(x), 1) / factors)
        tl.store(Rows + rows[:, None] * PADDED + columns, (x * (inverses / factors)[:, None]).to(tl.float8e4nv))
        tl.store(RowScales + across * padded_tokens + rows, scales * factors)
    if Columns is not None:
        start, length = 0, padded_tokens
        if Ends is not None:  # each expert's tokens make a matrix of their own
            expert = tl.load(Experts + tile * _BLOCK)
            start = tl.load(Ends + expert - 1, expert > 0, 0).to(tl.int64) // _BLOCK * _BLOCK
            length = (tl.load(Ends + expert) - start) // _BLOCK * _BLOCK
        scales, inverses = _scale(tl.max(tl.abs(x), 0))
        at = Columns + start * (WIDTH - 1) + columns[:, None] * length + rows
        tl.store(at, tl.trans((x * inverses).to(tl.float8e4nv)), columns[:, None] < WIDTH)
        tl.store(ColumnScales + tile * WIDTH + columns, scales, columns < WIDTH)


@triton.jit
def _weights(Weight, Values, Scales, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr):
    across, down, expert = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    DOWN: tl.constexpr = (HEIGHT + _BLOCK - 1) // _BLOCK
    ACROSS: tl.constexpr = (WIDTH + _BLOCK - 1) // _BLOCK
    rows, columns = down * _BLOCK + tl.arange(0, _BLOCK), across * _BLOCK + tl.arange(0, _BLOCK)
    inside = (rows < HEIGHT)[:, None] & (columns < WIDTH)
    block = tl.load(Weight + (expert * HEIGHT + rows[:, None]) * WIDTH + columns, inside, 0.0).to(tl.float32)
    scale, inverse = _scale(tl.max(tl.abs(block)))
    values = (block * inverse).to(tl.float8e4nv)
    if TRANSPOSED:
        at = Values + (expert * WIDTH + columns[:, None]) * (DOWN * _BLOCK) + rows
        tl.store(at, tl.trans(values), columns[:, None] < WIDTH)
        tl.store(Scales + (expert * ACROSS + across) * DOWN + down, scale)
    else:
        at = Values + (expert * HEIGHT + rows[:, None]) * (ACROSS * _BLOCK) + columns
        tl.store(at, values, rows[:, None] < HEIGHT)
        tl.store(Scales + (expert * DOWN + down) * ACROSS + across, scale)


def quantise_activations(
    x: Tensor,
    by_rows: bool,
    by_columns: bool,
    experts: Tensor | None = None,
    ends: Tensor | None = None,
    factors: Tensor | None = None,
) -> tuple[Operand | None, Operand | None]:
    """Reads [tokens, width] once, for a product that sums over its width, one that sums over its tokens, or both.

    The summed axis is padded with zeros to whole blocks. `experts` has each token's, and `factors` go into the scales.
    """
    tokens, width = x.shape
    down, across = triton.cdiv(tokens, BLOCK), triton.cdiv(width, BLOCK)
    rows = _empty(x, (down * BLOCK, across * BLOCK), (across, down * BLOCK)) if by_rows else None
    columns = _empty(x, (width, down * BLOCK), (down, width)) if by_columns else None
    outputs = *(rows or (None, None)), *(columns or (None, None))
    _activations[down * across,](
        x.contiguous(), factors, *outputs, experts, ends, tokens, width, across * BLOCK, num_warps=8
    )
    return rows and (rows[0][:tokens], rows[1].T[:tokens]), columns and (columns[0], columns[1].T)


def quantise_weights(weight: Tensor, transposed: bool) -> Operand:
    """Takes [.., outputs, inputs]. The last axis of the result is padded with zeros to whole blocks."""
    *experts, height, width = weight.shape
    down, across = triton.cdiv(height, BLOCK), triton.cdiv(width, BLOCK)
    shapes = ((width, down * BLOCK), (across, down)) if transposed else ((height, across * BLOCK), (down, across))
    operand = _empty(weight, *((*experts, *shape) for shape in shapes))
    _weights[across, down, *experts](weight.contiguous(), *operand, height, width, transposed, num_warps=8)
    return operand


def _empty(like: Tensor, values: tuple[int, ...], scales: tuple[int, ...]) -> Operand:
    return like.new_empty(values, dtype=torch.float8_e4m3fn), like.new_empty(scales, dtype=torch.float32)
