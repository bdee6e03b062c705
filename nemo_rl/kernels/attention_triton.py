"""Flash attention that reads its mask as bits and skips empty tiles. It uses no atomics, so it is deterministic."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.blockwise_attention import in_base_2, sink_gradient
from nemo_rl.kernels.key_mask import TILE, KeyMask, Mask
from nemo_rl.kernels.key_mask_triton import words_of_spans
from nemo_rl.kernels.tiles_triton import LOG2_E, Tiling, load_rows, padded, store_rows

_TILE = tl.constexpr(TILE)
_LENGTHS = ["num_rows", "num_keys", "num_tiles"]  # specialising on these would recompile for new micro-batches


@triton.jit
def _words(Words, tile, rows, num_rows, BOUNDS: tl.constexpr):
    """With `BOUNDS`, the mask is a `SpanMask`."""
    if BOUNDS:
        words = words_of_spans(Words, tile, rows, num_rows, BOUNDS, _TILE)
    else:
        words = tl.load(Words + tile * num_rows + rows, rows < num_rows, 0)
    return words


@triton.jit
def _is_set(words, bits):
    halves = tl.where(bits < 32, words.to(tl.int32), (words >> 32).to(tl.int32))
    return ((halves >> (bits & 31)) & 1) != 0


@triton.jit(do_not_specialize=_LENGTHS)
def _forward(
    Q, K, V, Out, LogSum, Words, Counts, Indices, scale, num_rows, num_keys, num_tiles, k_stride, k_head, v_stride,
    v_head, HEADS: tl.constexpr, GROUP: tl.constexpr, QK: tl.constexpr, QK_WIDTH: tl.constexpr, VO: tl.constexpr,
    VO_WIDTH: tl.constexpr, BLOCK: tl.constexpr, BOUNDS: tl.constexpr,
):  # fmt: skip
    block, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)  # the longest rows first
    rows, bits = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, _TILE)
    K += head // GROUP * k_head
    V += head // GROUP * v_head
    q = load_rows(Q + head * QK, rows, rows < num_rows, HEADS * QK, QK, QK_WIDTH)
    peak = tl.full([BLOCK], -1e30, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    out = tl.zeros([BLOCK, VO_WIDTH], tl.float32)
    for entry in range(tl.load(Counts + block)):
        tile = tl.load(Indices + block * num_tiles + entry)
        words = _words(Words, tile.to(tl.int64), rows, num_rows, BOUNDS)
        keys = tile * _TILE + bits
        k = load_rows(K, keys, keys < num_keys, k_stride, QK, QK_WIDTH)
        v = load_rows(V, keys, keys < num_keys, v_stride, VO, VO_WIDTH)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * LOG2_E)
        scores = tl.where(_is_set(words[:, None], bits[None, :]), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * shrink[:, None], input_precision="ieee")
        peak = new_peak
    total = tl.where(total > 0, total, 1.0)
    store_rows(Out + head * VO, out / total[:, None], rows, rows < num_rows, HEADS * VO, VO, VO_WIDTH)
    tl.store(LogSum + head * num_rows + rows, peak + tl.log2(total), rows < num_rows)


@triton.jit(do_not_specialize=_LENGTHS)
def _query_gradient(
    Q, K, V, Out, DOut, DQ, LogSum, Delta, Words, Counts, Indices, scale, num_rows, num_keys, num_tiles, k_stride,
    k_head, v_stride, v_head, HEADS: tl.constexpr, GROUP: tl.constexpr, QK: tl.constexpr, QK_WIDTH: tl.constexpr,
    VO: tl.constexpr, VO_WIDTH: tl.constexpr, BLOCK: tl.constexpr, BOUNDS: tl.constexpr,
):  # fmt: skip
    """Also writes `Delta`, each row's output dotted with its gradient, for `_key_value_gradient`."""
    block, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    rows, bits = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, _TILE)
    K += head // GROUP * k_head
    V += head // GROUP * v_head
    q = load_rows(Q + head * QK, rows, rows < num_rows, HEADS * QK, QK, QK_WIDTH)
    d_out = load_rows(DOut + head * VO, rows, rows < num_rows, HEADS * VO, VO, VO_WIDTH)
    out = load_rows(Out + head * VO, rows, rows < num_rows, HEADS * VO, VO, VO_WIDTH)
    delta = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1)
    tl.store(Delta + head * num_rows + rows, delta, rows < num_rows)
    log_sum = tl.load(LogSum + head * num_rows + rows, rows < num_rows, 0.0)
    d_q = tl.zeros([BLOCK, QK_WIDTH], tl.float32)
    for entry in range(tl.load(Counts + block)):
        tile = tl.load(Indices + block * num_tiles + entry)
        words = _words(Words, tile.to(tl.int64), rows, num_rows, BOUNDS)
        keys = tile * _TILE + bits
        k = load_rows(K, keys, keys < num_keys, k_stride, QK, QK_WIDTH)
        v = load_rows(V, keys, keys < num_keys, v_stride, VO, VO_WIDTH)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * LOG2_E)
        weights = tl.exp2(tl.where(_is_set(words[:, None], bits[None, :]), scores - log_sum[:, None], float("-inf")))
        d_scores = weights * (tl.dot(d_out, tl.trans(v), input_precision="ieee") - delta[:, None])
        d_q = tl.dot(d_scores.to(k.dtype), k, d_q, input_precision="ieee")
    store_rows(DQ + head * QK, d_q * scale, rows, rows < num_rows, HEADS * QK, QK, QK_WIDTH)


@triton.jit(do_not_specialize=_LENGTHS)
def _key_value_gradient(
    Q, K, V, DOut, DK, DV, LogSum, Delta, Words, Counts, Indices, scale, num_rows, num_keys, num_tiles, k_stride,
    k_head, v_stride, v_head, HEADS: tl.constexpr, GROUP: tl.constexpr, QK: tl.constexpr, QK_WIDTH: tl.constexpr,
    VO: tl.constexpr, VO_WIDTH: tl.constexpr, BLOCK: tl.constexpr, BOUNDS: tl.constexpr,
):  # fmt: skip
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    bits = tl.arange(0, _TILE)
    keys = tile * _TILE + bits
    k = load_rows(K + kv_head * k_head, keys, keys < num_keys, k_stride, QK, QK_WIDTH)
    v = load_rows(V + kv_head * v_head, keys, keys < num_keys, v_stride, VO, VO_WIDTH)
    d_k = tl.zeros([_TILE, QK_WIDTH], tl.float32)
    d_v = tl.zeros([_TILE, VO_WIDTH], tl.float32)
    for entry in range(tl.load(Counts + tile) * GROUP):
        head = kv_head * GROUP + entry % GROUP
        rows = tl.load(Indices + tile * num_tiles + entry // GROUP) * BLOCK + tl.arange(0, BLOCK)
        words = _words(Words, tile.to(tl.int64), rows, num_rows, BOUNDS)
        log_sum = tl.load(LogSum + head * num_rows + rows, rows < num_rows, 0.0)
        delta = tl.load(Delta + head * num_rows + rows, rows < num_rows, 0.0)
        q = load_rows(Q + head * QK, rows, rows < num_rows, HEADS * QK, QK, QK_WIDTH)
        d_out = load_rows(DOut + head * VO, rows, rows < num_rows, HEADS * VO, VO, VO_WIDTH)
        scores = tl.dot(k, tl.trans(q), input_precision="ieee") * (scale * LOG2_E)  # [keys, rows]
        weights = tl.exp2(tl.where(_is_set(words[None, :], bits[:, None]), scores - log_sum[None, :], float("-inf")))
        d_v = tl.dot(weights.to(v.dtype), d_out, d_v, input_precision="ieee")
        d_scores = weights * (tl.dot(v, tl.trans(d_out), input_precision="ieee") - delta[None, :])
        d_k = tl.dot(d_scores.to(k.dtype), q, d_k, input_precision="ieee")
    store_rows(DK + kv_head * QK, d_k * scale, keys, keys < num_keys, HEADS // GROUP * QK, QK, QK_WIDTH)
    store_rows(DV + kv_head * VO, d_v, keys, keys < num_keys, HEADS // GROUP * VO, VO, VO_WIDTH)


# By the most bytes in one head's vector: the tilings of `_forward`, `_query_gradient` and `_key_value_gradient`.
_TILINGS = {
    256: (Tiling(128, 8, 3), Tiling(128, 8, 2), Tiling(64, 4, 2)),
    512: (Tiling(128, 8, 2), Tiling(64, 4, 2), Tiling(64, 8, 2)),
    1024: (Tiling(16, 8, 1), Tiling(16, 8, 1), Tiling(16, 8, 1)),
}


def _run(kernel: Any, tensors: tuple[Tensor, ...], mask: Mask, factor: float) -> None:
    query, key, value = tensors[:3]
    qk, vo = query.shape[2], value.shape[2]
    qk_width, vo_width = padded(qk), padded(vo)
    tilings = _TILINGS[max(256, max(qk_width, vo_width) * query.element_size())]
    tiling = tilings[(_forward, _query_gradient, _key_value_gradient).index(kernel)]
    by_key = kernel is _key_value_gradient
    tiles = mask.tiles(tiling.block, by_key)
    seen, bounds = (mask.words, 0) if isinstance(mask, KeyMask) else (mask.spans, mask.spans.shape[1])
    assert key.stride(2) == value.stride(2) == 1 and seen.is_contiguous()
    kernel[len(tiles.counts), (key if by_key else query).shape[1]](
        *tensors, seen, tiles.counts, tiles.indices, factor * qk**-0.5, len(query), len(key),
        tiles.indices.shape[1], *key.stride()[:2], *value.stride()[:2], query.shape[1], query.shape[1] // key.shape[1],
        qk, qk_width, vo, vo_width, tiling.block, bounds, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip


def forward_fused(query: Tensor, key: Tensor, value: Tensor, mask: Mask, factor: float) -> tuple[Tensor, Tensor]:
    out = query.new_empty(*query.shape[:2], value.shape[2])
    log_sum = query.new_empty(query.shape[1], len(query), dtype=torch.float32)  # to the base 2
    _run(_forward, (query, key, value, out, log_sum), mask, factor)
    return out, log_sum


def backward_fused(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, d_out: Tensor, log_sum: Tensor, mask: Mask, factor: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    d_query, d_key, d_value = (tensor.new_empty(tensor.shape) for tensor in (query, key, value))
    delta = torch.empty_like(log_sum)
    _run(_query_gradient, (query, key, value, out, d_out, d_query, log_sum, delta), mask, factor)
    _run(_key_value_gradient, (query, key, value, d_out, d_key, d_value, log_sum, delta), mask, factor)
    return d_query, d_key, d_value, delta


class _MaskedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Mask, factor: float, sinks: Tensor | None
    ) -> Tensor:
        out, log_sum = forward_fused(query, key, value, mask, factor)
        if sinks is not None:  # with the sink in both results, the backward kernels need not know of it
            without, log_sum = log_sum, torch.logaddexp2(log_sum, in_base_2(sinks))
            out.mul_((without - log_sum).exp2().T[..., None])
        ctx.save_for_backward(query, key, value, out, log_sum, sinks)
        ctx.settings = mask, factor
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, log_sum, sinks = ctx.saved_tensors
        *gradients, delta = backward_fused(query, key, value, out, d_out.contiguous(), log_sum, *ctx.settings)
        return *gradients, None, None, None if sinks is None else sink_gradient(sinks, log_sum, delta)


def attend_fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, factor: float = 1, sinks: Tensor | None = None
) -> Tensor:
    return _MaskedAttention.apply(query.contiguous(), key, value, mask, factor, sinks)
