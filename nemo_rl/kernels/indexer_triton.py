"""The indexer's scores, summed over heads in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.tiles_triton import load_rows, padded

_ROWS, _KEYS, _WARPS, _STAGES = 64, 128, 4, 3


@triton.jit(do_not_specialize=["num_rows", "num_keys", "stride"])
def _scores(
    Q, K, Weights, Spans, Out, num_rows, num_keys, stride, top_k, HEADS: tl.constexpr, DIM: tl.constexpr,
    WIDTH: tl.constexpr, BOUNDS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    row_blocks = tl.cdiv(num_rows, ROWS)
    rows = (tl.program_id(0) % row_blocks * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    first, inside = tl.program_id(0) // row_blocks * KEYS, rows < num_rows
    Spans += rows * BOUNDS
    seen, seen_here = tl.zeros([ROWS], tl.int32), tl.zeros([ROWS], tl.int32)
    for bound in tl.static_range(0, BOUNDS, 2):
        start, stop = tl.load(Spans + bound, inside, 0), tl.load(Spans + bound + 1, inside, 0)
        seen += stop - start
        seen_here += tl.maximum(tl.minimum(stop, first + KEYS) - tl.maximum(start, first), 0)
    if tl.max(tl.where(seen > top_k, seen_here, 0)) > 0:
        keys = first + tl.arange(0, KEYS)
        k = load_rows(K, keys, keys < num_keys, DIM, DIM, WIDTH)
        total = tl.zeros([ROWS, KEYS], tl.float32)
        for head in range(HEADS):
            q = load_rows(Q + head * DIM, rows, inside, HEADS * DIM, DIM, WIDTH)
            weight = tl.load(Weights + rows * HEADS + head, inside, 0.0)
            total += weight[:, None] * tl.maximum(tl.dot(q, tl.trans(k), input_precision="ieee"), 0.0)
        columns, before = tl.full([ROWS, KEYS], -1, tl.int32), tl.zeros([ROWS], tl.int32)
        for bound in tl.static_range(0, BOUNDS, 2):
            low, high = tl.load(Spans + bound, inside, 0), tl.load(Spans + bound + 1, inside, 0)
            in_range = (keys[None, :] >= low[:, None]) & (keys[None, :] < high[:, None])
            columns = tl.where(in_range, keys[None, :] + (before - low)[:, None], columns)
            before += high - low
        tl.store(Out + rows[:, None] * stride + columns, total, columns >= 0)


def index_scores_fused(
    query: Tensor, key: Tensor, head_weights: Tensor, spans: Tensor, longest: int, top_k: int
) -> Tensor:
    """Returns [tokens, at least `longest`]: each token's scores of its visible keys, then uninitialised values.

    A token that sees no more than `top_k` keys has no choice to make, and its row may be left unwritten.
    """
    rows, heads, dim = query.shape
    out = query.new_empty(rows, triton.cdiv(longest, 16) * 16, dtype=torch.float32)
    tile = (_ROWS, _KEYS) if query.element_size() == 2 else (32, 32)  # float32 products are made in registers
    _scores[triton.cdiv(rows, tile[0]) * triton.cdiv(len(key), tile[1]),](
        query.contiguous(), key.contiguous(), head_weights.contiguous(), spans.contiguous(), out, rows, len(key),
        out.stride(0), top_k, heads, dim, padded(dim), spans.shape[1], *tile, num_warps=_WARPS, num_stages=_STAGES,
    )  # fmt: skip
    return out
