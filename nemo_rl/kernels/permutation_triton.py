"""A token's copies, written or summed with one read of each row."""

# mypy: disable-error-code="no-untyped-def"
# Triton reads a kernel's annotations as types of its own.

import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.tiles_triton import padded


@triton.jit
def _move(Tokens, Pairs, Places, DIM: tl.constexpr, CHOICES: tl.constexpr, BLOCK: tl.constexpr, SPREAD: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    Places += token * CHOICES
    if SPREAD:
        values = tl.load(Tokens + token * DIM + columns, columns < DIM)
        for choice in tl.static_range(CHOICES):
            tl.store(Pairs + tl.load(Places + choice) * DIM + columns, values, columns < DIM)
    else:
        total = tl.zeros([BLOCK], tl.float32)
        for choice in tl.static_range(CHOICES):
            total += tl.load(Pairs + tl.load(Places + choice) * DIM + columns, columns < DIM)
        tl.store(Tokens + token * DIM + columns, total, columns < DIM)


def move_fused(rows: Tensor, places: Tensor, spreading: bool) -> Tensor:
    """`places` is [tokens, choices], int64."""
    dim, block = rows.shape[1], min(2048, padded(rows.shape[1]))
    out = rows.new_empty(places.numel() if spreading else len(places), dim)
    tensors = (rows.contiguous(), out) if spreading else (out, rows.contiguous())
    _move[len(places), triton.cdiv(dim, block)](*tensors, places, dim, places.shape[1], block, spreading)
    return out
