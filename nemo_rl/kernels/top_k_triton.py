"""Top-k of each row by radix select: find the k-th score, two bits a pass, and then list the keys that reach it."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _WARPS = 4096, 8


@triton.jit
def _float_of(rank):
    """The float32 with this rank in the order of all float32 values, where 0.0 has rank 0."""
    rank = tl.maximum(rank, -0x7F800001).to(tl.int32)  # below minus infinity are NaNs
    return tl.where(rank < 0, rank ^ 0x7FFFFFFF, rank).to(tl.float32, bitcast=True)


@triton.jit
def _load(Scores, offsets, count):
    # Rows are padded to 16, and a mask in whole 16s lets the loads be wide.
    return tl.where(offsets < count, tl.load(Scores + offsets, offsets < (count + 15) // 16 * 16), float("nan"))


@triton.jit
def _threshold(Scores, count, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """Returns a score that at least TOP_K reach, and how many scores equal to it are kept."""
    low, step = tl.full([], -(1 << 31), tl.int64), tl.full([], 1 << 30, tl.int64)
    reach, above = count, count * 0  # the scores at `low` or more, and at `low + 4 * step` or more
    while (step > 0) & (reach > TOP_K):
        first, second, third = _float_of(low + step), _float_of(low + 2 * step), _float_of(low + 3 * step)
        ones, twos, threes = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
        for start in range(0, count, BLOCK):
            scores = _load(Scores, start + tl.arange(0, BLOCK), count)
            ones += (scores >= first).to(tl.int32)
            twos += (scores >= second).to(tl.int32)
            threes += (scores >= third).to(tl.int32)
        one, two, three = tl.sum(ones), tl.sum(twos), tl.sum(threes)
        low += step * ((one >= TOP_K).to(tl.int64) + (two >= TOP_K).to(tl.int64) + (three >= TOP_K).to(tl.int64))
        reach = tl.where(three >= TOP_K, three, tl.where(two >= TOP_K, two, tl.where(one >= TOP_K, one, reach)))
        above = tl.where(one < TOP_K, one, tl.where(two < TOP_K, two, tl.where(three < TOP_K, three, above)))
        step >>= 2
    return _float_of(low), TOP_K - above


@triton.jit
def _keys_at(Spans, offsets, BOUNDS: tl.constexpr):
    """Turns places among a row's visible keys into the keys' indices, by adding the gaps between its ranges."""
    keys = offsets + tl.load(Spans)
    for bound in tl.static_range(2, BOUNDS, 2):
        stop = tl.load(Spans + bound - 1)
        keys += tl.where(keys >= stop, tl.load(Spans + bound) - stop, 0)
    return keys


@triton.jit
def _highest(Scores, Spans, Indices, stride, BOUNDS: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.num_programs(0).to(tl.int64) - 1 - tl.program_id(0)  # the longest first
    Scores += row * stride
    Indices += row * TOP_K
    Spans += row * BOUNDS
    count = tl.load(Spans + 1) - tl.load(Spans)
    for bound in tl.static_range(2, BOUNDS, 2):
        count += tl.load(Spans + bound + 1) - tl.load(Spans + bound)
    threshold, ties = _threshold(Scores, count, TOP_K, BLOCK)
    higher_before, tied_before = count * 0, count * 0
    for start in range(0, count, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        scores = _load(Scores, offsets, count)
        is_higher = (scores > threshold) | ((count <= TOP_K) & (offsets < count))
        is_tied = (scores == threshold) & (count > TOP_K)
        marks = is_higher.to(tl.int32) + (is_tied.to(tl.int32) << 16)  # one scan counts both
        counts, totals = tl.cumsum(marks, 0), tl.sum(marks)
        higher, tied = higher_before + (counts & 0xFFFF), tied_before + (counts >> 16)
        keys = _keys_at(Spans, offsets, BOUNDS)
        tl.store(Indices + higher + tl.minimum(tied, ties) - 1, keys, is_higher | (is_tied & (tied <= ties)))
        higher_before, tied_before = higher_before + (totals & 0xFFFF), tied_before + (totals >> 16)
    for start in range(higher_before + tl.minimum(tied_before, ties), TOP_K, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        tl.store(Indices + offsets, -1, offsets < TOP_K)


def write_highest(scores: Tensor, spans: Tensor, indices: Tensor) -> None:
    """Writes the top-k keys to `indices`. `scores` comes from `index_scores_fused`. The earliest key wins a tie."""
    assert indices.is_contiguous() and scores.stride(0) % 16 == 0
    _highest[len(scores),](
        scores,
        spans.contiguous(),
        indices,
        scores.stride(0),
        spans.shape[1],
        indices.shape[1],
        _BLOCK,
        num_warps=_WARPS,
    )
