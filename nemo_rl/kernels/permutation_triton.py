"""MoE token permutation, which writes or sums a token's copies with one read of each."""

import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.tiles_triton import padded


@triton.jit
def _move(Tokens, Pairs, Index, DIM: tl.constexpr, CHOICES: tl.constexpr, BLOCK: tl.constexpr, PERMUTE: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    Index += token * CHOICES
    if PERMUTE:
        values = tl.load(Tokens + token * DIM + columns, columns < DIM)
        for choice in tl.static_range(CHOICES):
            tl.store(Pairs + tl.load(Index + choice) * DIM + columns, values, columns < DIM)
    else:
        total = tl.zeros([BLOCK], tl.float32)
        for choice in tl.static_range(CHOICES):
            total += tl.load(Pairs + tl.load(Index + choice) * DIM + columns, columns < DIM)
        tl.store(Tokens + token * DIM + columns, total, columns < DIM)


def permute_fused(rows: Tensor, positions: Tensor, count: int, permuting: bool) -> Tensor:
    """`positions` is [tokens, choices], int64, and points into `count` rows."""
    dim = rows.shape[1]
    block = min(2048, padded(dim))
    out = rows.new_empty(count if permuting else len(positions), dim)
    tensors = (rows.contiguous(), out) if permuting else (out, rows.contiguous())
    _move[len(positions), triton.cdiv(dim, block)](*tensors, positions, dim, positions.shape[1], block, permuting)
    return out
