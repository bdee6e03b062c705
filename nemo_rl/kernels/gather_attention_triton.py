"""Flash attention over gathered latents, one token to a program. It uses no atomics, so it is deterministic.

The latents' gradient is computed in chunks of tokens: one term for each (token, key) pair, and then each key's sum.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.scatter_triton import add_rows_at
from nemo_rl.kernels.tiles_triton import LOG2_E, Tiling, load_rows, padded, store_rows
from nemo_rl.kernels.tuning import PAIRS_AT_ONCE


@triton.jit
def _count(Indices, SLOTS: tl.constexpr, WIDTH: tl.constexpr):
    slots = tl.arange(0, WIDTH)
    return tl.sum((tl.load(Indices + slots, slots < SLOTS, -1) >= 0).to(tl.int32))


@triton.jit
def _forward(
    Q, QRope, Latents, Indices, Out, LogSum, scale, q_row, q_head, rope_row, rope_head, HEADS: tl.constexpr,
    DIM: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr, ROPE_WIDTH: tl.constexpr, SLOTS: tl.constexpr,
    SLOTS_WIDTH: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUP + tl.arange(0, GROUP)
    Indices += row * SLOTS
    count = _count(Indices, SLOTS, SLOTS_WIDTH)
    q = load_rows(Q + row * q_row, heads, heads < HEADS, q_head, DIM, WIDTH)
    q_rope = load_rows(QRope + row * rope_row, heads, heads < HEADS, rope_head, ROPE, ROPE_WIDTH)
    peak = tl.full([GROUP], -1e30, tl.float32)
    total = tl.zeros([GROUP], tl.float32)
    out = tl.zeros([GROUP, WIDTH], tl.float32)
    for start in range(0, count, BLOCK):
        slots = start + tl.arange(0, BLOCK)
        keys = tl.load(Indices + slots, slots < count, 0)
        k = load_rows(Latents, keys, slots < count, DIM + ROPE, DIM, WIDTH)
        k_rope = load_rows(Latents + DIM, keys, slots < count, DIM + ROPE, ROPE, ROPE_WIDTH)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee") * (scale * LOG2_E)
        scores = tl.where(slots[None, :] < count, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weights, 1)
        out = tl.dot(weights.to(k.dtype), k, out * shrink[:, None], input_precision="ieee")
        peak = new_peak
    total = tl.where(total > 0, total, 1.0)
    store_rows(Out + row * HEADS * DIM, out / total[:, None], heads, heads < HEADS, DIM, DIM, WIDTH)
    tl.store(LogSum + row * HEADS + heads, peak + tl.log2(total), heads < HEADS)


@triton.jit
def _stack(
    Q, QRope, DOut, Out, Vectors, Delta, q_row, q_head, rope_row, rope_head, d_row, d_head, HEADS: tl.constexpr,
    DIM: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr, ROPE_WIDTH: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Fills a token's `Vectors` with its heads' queries, then their output gradients. `Delta` is `DOut . Out`."""
    row, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUP + tl.arange(0, GROUP)
    Vectors += row * 2 * HEADS * (DIM + ROPE)
    q = load_rows(Q + row * q_row, heads, heads < HEADS, q_head, DIM, WIDTH)
    q_rope = load_rows(QRope + row * rope_row, heads, heads < HEADS, rope_head, ROPE, ROPE_WIDTH)
    d_out = load_rows(DOut + row * d_row, heads, heads < HEADS, d_head, DIM, WIDTH)
    out = load_rows(Out + row * HEADS * DIM, heads, heads < HEADS, DIM, DIM, WIDTH)
    store_rows(Vectors, q, heads, heads < HEADS, DIM + ROPE, DIM, WIDTH)
    store_rows(Vectors + DIM, q_rope, heads, heads < HEADS, DIM + ROPE, ROPE, ROPE_WIDTH)
    store_rows(Vectors, d_out, HEADS + heads, heads < HEADS, DIM + ROPE, DIM, WIDTH)
    tl.store(Delta + row * HEADS + heads, tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1), heads < HEADS)


@triton.jit
def _coefficients(
    Vectors, Latents, Indices, LogSum, Delta, Coeffs, scale, HEADS: tl.constexpr, DIM: tl.constexpr,
    STEP: tl.constexpr, SLOTS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes each vector's coefficient in the gradient of each key. `DIM` includes the rotary columns."""
    blocks: tl.constexpr = (SLOTS + BLOCK - 1) // BLOCK
    row, first = tl.program_id(0).to(tl.int64) // blocks, tl.program_id(0) % blocks * BLOCK
    if tl.load(Indices + row * SLOTS + first) >= 0:
        heads, slots = tl.program_id(1) * GROUP + tl.arange(0, GROUP), first + tl.arange(0, BLOCK)
        keys = tl.load(Indices + row * SLOTS + slots, slots < SLOTS, -1)
        vectors = Vectors + (row * 2 * HEADS + heads[:, None]) * DIM
        latents = Latents + keys.to(tl.int64)[:, None] * DIM
        scores, d_weights = tl.zeros([GROUP, BLOCK], tl.float32), tl.zeros([GROUP, BLOCK], tl.float32)
        for start in range(0, DIM, STEP):
            columns = start + tl.arange(0, STEP)[None, :]
            k = tl.load(latents + columns, (keys[:, None] >= 0) & (columns < DIM), 0.0)
            q = tl.load(vectors + columns, (heads[:, None] < HEADS) & (columns < DIM), 0.0)
            d_out = tl.load(vectors + HEADS * DIM + columns, (heads[:, None] < HEADS) & (columns < DIM), 0.0)
            scores = tl.dot(q, tl.trans(k), scores, input_precision="ieee")
            d_weights = tl.dot(d_out, tl.trans(k), d_weights, input_precision="ieee")
        log_sum = tl.load(LogSum + row * HEADS + heads, heads < HEADS, 0.0)[:, None]
        delta = tl.load(Delta + row * HEADS + heads, heads < HEADS, 0.0)[:, None]
        weights = tl.exp2(tl.where(keys[None, :] >= 0, scores * (scale * LOG2_E) - log_sum, float("-inf")))
        coeffs = Coeffs + (row * 2 * HEADS + heads[:, None]) * SLOTS + slots[None, :]
        inside = (heads[:, None] < HEADS) & (slots[None, :] < SLOTS)
        tl.store(coeffs, weights * (d_weights - delta) * scale, inside)
        tl.store(coeffs + HEADS * SLOTS, weights, inside)


@triton.jit
def _query_gradient(
    Coeffs, Latents, Indices, DQ, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr,
    ROPE_WIDTH: tl.constexpr, SLOTS: tl.constexpr, SLOTS_WIDTH: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """BLOCK divides the BLOCK of `_coefficients`, so this kernel reads only what that one wrote."""
    row, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUP + tl.arange(0, GROUP)
    Indices += row * SLOTS
    Coeffs += (row * 2 * HEADS + heads[:, None]) * SLOTS
    count = _count(Indices, SLOTS, SLOTS_WIDTH)
    d_q, d_q_rope = tl.zeros([GROUP, WIDTH], tl.float32), tl.zeros([GROUP, ROPE_WIDTH], tl.float32)
    for start in range(0, count, BLOCK):
        slots = start + tl.arange(0, BLOCK)
        keys = tl.load(Indices + slots, slots < count, 0)
        k = load_rows(Latents, keys, slots < count, DIM + ROPE, DIM, WIDTH)
        k_rope = load_rows(Latents + DIM, keys, slots < count, DIM + ROPE, ROPE, ROPE_WIDTH)
        d_scores = tl.load(Coeffs + slots[None, :], (heads[:, None] < HEADS) & (slots[None, :] < SLOTS), 0.0)
        d_q = tl.dot(d_scores, k, d_q, input_precision="ieee")
        d_q_rope = tl.dot(d_scores, k_rope, d_q_rope, input_precision="ieee")
    DQ += row * HEADS * (DIM + ROPE)
    store_rows(DQ, d_q, heads, heads < HEADS, DIM + ROPE, DIM, WIDTH)
    store_rows(DQ + DIM, d_q_rope, heads, heads < HEADS, DIM + ROPE, ROPE, ROPE_WIDTH)


# By the heads in a program: the tilings of `_forward`, `_coefficients` and `_query_gradient`.
_TILINGS = {
    16: (Tiling(64, 4, 2), Tiling(128, 4, 3), Tiling(32, 4, 5)),
    32: (Tiling(32, 4, 3), Tiling(128, 4, 3), Tiling(32, 4, 3)),
    64: (Tiling(64, 8, 2), Tiling(128, 4, 3), Tiling(32, 8, 5)),
}
_FLOAT32 = Tiling(16, 8, 1)
_STACKED, _STEP = 8, 64


def _run(kernel: Any, arguments: tuple[Any, ...], query: Tensor, latents: Tensor, indices: Tensor) -> None:
    (rows, slots), (heads, dim), is_wide = indices.shape, query.shape[1:], query.element_size() > 2
    rope, group = latents.shape[1] - dim, 16 if is_wide else min(64, padded(heads))
    tiling = _FLOAT32 if is_wide else _TILINGS[group][(_forward, _coefficients, _query_gradient).index(kernel)]
    if kernel is _coefficients:
        programs, sizes = rows * triton.cdiv(slots, tiling.block), [dim + rope, _STEP, slots]
    else:
        programs, sizes = rows, [dim, padded(dim), rope, padded(rope), slots, padded(slots)]
    kernel[programs, triton.cdiv(heads, group)](
        *arguments, heads, *sizes, group, tiling.block, num_warps=tiling.warps, num_stages=tiling.stages
    )


class _GatheredAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, query_rope: Tensor, latents: Tensor, indices: Tensor, scale: float) -> Tensor:
        out, log_sum = query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)
        strides = *query.stride()[:2], *query_rope.stride()[:2]
        _run(_forward, (query, query_rope, latents, indices, out, log_sum, scale, *strides), query, latents, indices)
        ctx.save_for_backward(query, query_rope, latents, out, log_sum)
        ctx.indices, ctx.scale = indices, scale  # layers share the indices, so they are not offloaded with one
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, query_rope, latents, out, log_sum = ctx.saved_tensors
        (count, heads, dim), slots, width = query.shape, ctx.indices.shape[1], latents.shape[1]
        d_out = d_out if d_out.stride(2) == 1 else d_out.contiguous()
        d_query = query.new_empty(count, heads, width)
        d_latents = torch.zeros_like(latents, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        step = min(count, max(1, PAIRS_AT_ONCE // slots))
        all_vectors, all_coeffs = query.new_zeros(step, 2 * heads, width), query.new_empty(step, 2 * heads, slots)
        delta = log_sum.new_empty(step, heads)
        for start in range(0, count, step):
            rows = slice(start, start + step)
            indices = ctx.indices[rows]
            vectors, coeffs = all_vectors[: len(indices)], all_coeffs[: len(indices)]
            _stack[len(indices), triton.cdiv(heads, _STACKED)](
                query[rows], query_rope[rows], d_out[rows], out[rows], vectors, delta, *query.stride()[:2],
                *query_rope.stride()[:2], *d_out.stride()[:2], heads, dim, padded(dim), width - dim,
                padded(width - dim), _STACKED,
            )  # fmt: skip
            _run(
                _coefficients,
                (vectors, latents, indices, log_sum[rows], delta, coeffs, ctx.scale),
                query,
                latents,
                indices,
            )
            _run(_query_gradient, (coeffs, latents, indices, d_query[rows]), query, latents, indices)
            if d_latents is not None:  # an empty slot's coefficients may be anything, and its term is not read
                add_rows_at(d_latents, indices.flatten(), (coeffs.mT @ vectors).flatten(0, 1))
        return d_query[..., :dim], d_query[..., dim:], d_latents, None, None


def attend_gathered_fused(query: Tensor, query_rope: Tensor, latents: Tensor, indices: Tensor, scale: float) -> Tensor:
    assert query.stride(2) == query_rope.stride(2) == 1
    return _GatheredAttention.apply(query, query_rope, latents.contiguous(), indices.contiguous(), scale)
