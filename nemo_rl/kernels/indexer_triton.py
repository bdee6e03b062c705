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
    WIDTH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    row_blocks = tl.cdiv(num_rows, ROWS)
    rows = (tl.program_id(0) % row_blocks * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    first, inside = tl.program_id(0) // row_blocks * KEYS, rows < num_rows
    parent_start, parent_stop = tl.load(Spans + rows * 4, inside, 0), tl.load(Spans + rows * 4 + 1, inside, 0)
    start, stop = tl.load(Spans + rows * 4 + 2, inside, 0), tl.load(Spans + rows * 4 + 3, inside, 0)
    sees = ((parent_start < first + KEYS) & (first < parent_stop)) | ((start < first + KEYS) & (first < stop))
    if tl.max((sees & (parent_stop - parent_start + stop - start > top_k)).to(tl.int32)) > 0:
        keys = first + tl.arange(0, KEYS)
        k = load_rows(K, keys, keys < num_keys, DIM, DIM, WIDTH)
        total = tl.zeros([ROWS, KEYS], tl.float32)
        for head in range(HEADS):
            q = load_rows(Q + head * DIM, rows, inside, HEADS * DIM, DIM, WIDTH)
            weight = tl.load(Weights + rows * HEADS + head, inside, 0.0)
            total += weight[:, None] * tl.maximum(tl.dot(q, tl.trans(k), input_precision="ieee"), 0.0)
        in_parent = (keys[None, :] >= parent_start[:, None]) & (keys[None, :] < parent_stop[:, None])
        in_segment = (keys[None, :] >= start[:, None]) & (keys[None, :] < stop[:, None])
        unseen = parent_start[:, None] + tl.where(in_segment, (start - parent_stop)[:, None], 0)
        tl.store(Out + rows[:, None] * stride + (keys[None, :] - unseen), total, in_parent | in_segment)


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
        out.stride(0), top_k, heads, dim, padded(dim), *tile, num_warps=_WARPS, num_stages=_STAGES,
    )  # fmt: skip
    return out
