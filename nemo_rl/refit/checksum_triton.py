"""The checksum on a GPU, in one read of the bytes. Its atomics add integers, so their order changes nothing."""

# mypy: disable-error-code="no-untyped-def"

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_WIDTH, _ROWS = tl.constexpr(4096), tl.constexpr(4)


@triton.jit
def _factors(positions):
    """Scrambled, since with factors linear in the position two opposite moves would cancel."""
    mixed = (positions.to(tl.int64) + 1) * 0x2545F4914F6CDD1D
    return ((mixed ^ (mixed >> 29)) * 0x369DEA0F31A53F85) | 1


@triton.jit
def _add_rows(Words, Total, count):
    rows, columns = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS), tl.arange(0, _WIDTH)
    places = rows[:, None] * _WIDTH + columns[None, :]
    words = tl.load(Words + places, places < count, 0).to(tl.int64)
    by_column = tl.sum(words * _factors(rows + _WIDTH)[:, None], 0)
    tl.atomic_add(Total, tl.sum(by_column * _factors(columns)), sem="relaxed")


def positional_sum(data: Tensor) -> Tensor:
    """The sum, modulo 2^64, of each 32-bit word times odd factors for its row and its column."""
    if len(data) % 4 or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(-len(data) % 4)])
    words, total = data.view(torch.int32), data.new_zeros((), dtype=torch.int64)
    with torch.cuda.device_of(data):
        _add_rows[(math.ceil(len(words) / (_ROWS.value * _WIDTH.value)),)](words, total, len(words), num_warps=8)
    return total
