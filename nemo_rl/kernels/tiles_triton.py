"""Loads and stores of some rows of a matrix, padded to the widths that Triton takes."""

from dataclasses import dataclass

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@dataclass(frozen=True)
class Tiling:
    block: int  # queries or keys in a tile
    warps: int
    stages: int


def padded(dim: int) -> int:
    return max(16, triton.next_power_of_2(dim))


@triton.jit
def load_rows(base, rows, inside, stride, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Returns [rows, WIDTH], with zeros past DIM and in the rows that are not `inside`."""
    columns = tl.arange(0, WIDTH)[None, :]
    mask = inside[:, None]
    if DIM != WIDTH:
        mask &= columns < DIM
    return tl.load(base + rows.to(tl.int64)[:, None] * stride + columns, mask, 0.0)


@triton.jit
def store_rows(base, block, rows, inside, stride, DIM: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)[None, :]
    mask = inside[:, None] & (columns < DIM)
    tl.store(base + rows.to(tl.int64)[:, None] * stride + columns, block.to(base.dtype.element_ty), mask)
