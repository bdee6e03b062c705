"""A deterministic `index_add_`: each row of the total sums its terms in order, without atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.tiles_triton import load_rows, padded

_TERMS, _WARPS = 2, 1


@triton.jit
def _add_to(Total, sums, DIM: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    tl.store(Total + columns, tl.load(Total + columns, columns < DIM) + tl.sum(sums, 0), columns < DIM)


@triton.jit
def _add_terms(
    Total, Terms, Order, Bounds, FIRST: tl.constexpr, REST: tl.constexpr, REST_WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """A row is read in two parts, so that a width such as 576 needs no padding."""
    row = tl.program_id(0).to(tl.int64)
    begin, end = tl.load(Bounds + row), tl.load(Bounds + row + 1)
    if begin < end:
        first, rest = tl.zeros([BLOCK, FIRST], tl.float32), tl.zeros([BLOCK, REST_WIDTH], tl.float32)
        for start in range(begin, end, BLOCK):
            offsets = start + tl.arange(0, BLOCK)
            terms = tl.load(Order + offsets, offsets < end, 0)
            first += load_rows(Terms, terms, offsets < end, FIRST + REST, FIRST, FIRST)
            rest += load_rows(Terms + FIRST, terms, offsets < end, FIRST + REST, REST, REST_WIDTH)
        _add_to(Total + row * (FIRST + REST), first, FIRST, FIRST)
        _add_to(Total + row * (FIRST + REST) + FIRST, rest, REST, REST_WIDTH)


def add_rows_at(total: Tensor, indices: Tensor, terms: Tensor) -> None:
    """`total` is [rows, width] in float32. A term whose index is -1 is left out."""
    ordered, order = indices.sort(stable=True)
    rows = torch.arange(len(total) + 1, dtype=indices.dtype, device=total.device)
    bounds = torch.searchsorted(ordered, rows, out_int32=True)
    first = triton.next_power_of_2(total.shape[1]) // 2
    rest = total.shape[1] - first
    _add_terms[len(total),](total, terms, order, bounds, first, rest, padded(rest), _TERMS, num_warps=_WARPS)
