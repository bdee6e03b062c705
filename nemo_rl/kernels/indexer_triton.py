"""The indexer's scores, summed over heads in registers."""

# mypy: disable-error-code="no-untyped-def"
# Triton reads a kernel's annotations as types of its own.

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.key_mask import TILE

_ROWS, _WORDS = 64, 2


@triton.jit(do_not_specialize=["num_rows", "num_keys", "word_stride"])
def _scores(
    Q, K, Weights, Words, Out, num_rows, num_keys, word_stride, HEADS: tl.constexpr, DIM: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, WORDS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    tiles = (tl.program_id(0) * WORDS + tl.arange(0, WORDS)).to(tl.int64)[None, :]
    words = tl.load(Words + tiles * word_stride + rows, (rows < num_rows) & (tiles * TILE < num_keys), 0)
    if tl.max((words != 0).to(tl.int32)) > 0:
        keys, columns = tl.program_id(0) * WORDS * TILE + tl.arange(0, WORDS * TILE), tl.arange(0, WIDTH)[None, :]
        k = tl.load(K + keys[:, None] * DIM + columns, (keys[:, None] < num_keys) & (columns < DIM), 0.0)
        total = tl.zeros([ROWS, WORDS * TILE], tl.float32)
        for head in range(HEADS):
            q = tl.load(Q + (rows * HEADS + head) * DIM + columns, (rows < num_rows) & (columns < DIM), 0.0)
            weight = tl.load(Weights + rows * HEADS + head, rows < num_rows, 0.0)
            total += weight * tl.maximum(tl.dot(q, tl.trans(k), input_precision="ieee"), 0.0)
        tl.store(Out + rows * num_keys + keys[None, :], total, (rows < num_rows) & (keys[None, :] < num_keys))


def index_scores_fused(query: Tensor, key: Tensor, head_weights: Tensor, words: Tensor) -> Tensor:
    """[rows, keys]. A tile in which `words` shows nothing visible is left unwritten."""
    rows, heads, dim = query.shape
    out = query.new_empty(rows, len(key), dtype=torch.float32)
    _scores[triton.cdiv(len(key), _WORDS * TILE), triton.cdiv(rows, _ROWS)](
        query.contiguous(), key.contiguous(), head_weights.contiguous(), words, out, rows, len(key), words.stride(0),
        heads, dim, max(16, triton.next_power_of_2(dim)), _ROWS, _WORDS, TILE, num_stages=2,
    )  # fmt: skip
    return out
