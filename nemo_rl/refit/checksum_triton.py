"""Checksums on a GPU, in one read of the bytes. The atomics add integers, so their order changes nothing."""

# mypy: disable-error-code="no-untyped-def"

from collections.abc import Iterable

import torch
import triton
import triton.language as tl
from torch import Tensor

_WIDTH, _ROWS = tl.constexpr(4096), tl.constexpr(4)
_MOST_PROGRAMS = 1024  # for each tensor
_BATCH_BYTES = 2**28  # a tensor may be a temporary, which stays alive until its batch is launched


@triton.jit
def _factors(positions):
    """Scrambled factors: if they were linear in the position, two opposite moves would cancel."""
    mixed = (positions.to(tl.int64) + 1) * 0x2545F4914F6CDD1D
    return ((mixed ^ (mixed >> 29)) * 0x369DEA0F31A53F85) | 1


@triton.jit
def _add_rows(Table, Totals):
    tensor, first_row = tl.program_id(0), tl.program_id(1).to(tl.int64) * _ROWS
    Words, count = tl.load(Table + 2 * tensor).to(tl.pointer_type(tl.int32)), tl.load(Table + 2 * tensor + 1)
    columns, by_column = tl.arange(0, _WIDTH), tl.zeros([_WIDTH], tl.int64)
    if first_row * _WIDTH < count:
        while first_row * _WIDTH < count:
            for offset in tl.static_range(_ROWS):
                indices = (first_row + offset) * _WIDTH + columns
                words = tl.load(Words + indices, indices < count, 0).to(tl.int64)
                by_column += words * _factors(first_row + offset + _WIDTH)
            first_row += tl.num_programs(1) * _ROWS
        tl.atomic_add(Totals + tensor, tl.sum(by_column * _factors(columns)), sem="relaxed")


def positional_sums(tensors: Iterable[Tensor]) -> Tensor:
    """Each tensor's sum, modulo 2^64, of every 32-bit word times odd factors for its row and its column.

    A launch takes longer than reading an expert, so many tensors share one.
    """
    sums, batch, size = [], [], 0
    for tensor in map(_whole_words, tensors):
        batch.append(tensor)
        size += tensor.nbytes
        if size >= _BATCH_BYTES:
            sums.append(_launch(batch))
            batch, size = [], 0
    if batch:
        sums.append(_launch(batch))
    return torch.cat(sums) if sums else torch.zeros(0, dtype=torch.int64)


def _whole_words(tensor: Tensor) -> Tensor:
    if tensor.nbytes % 4 == 0 and tensor.data_ptr() % 4 == 0:
        return tensor
    data = tensor.detach().view(-1).view(torch.uint8)
    return torch.cat([data, data.new_zeros(-len(data) % 4)])


def _launch(batch: list[Tensor]) -> Tensor:
    rows = [(tensor.data_ptr(), tensor.nbytes // 4) for tensor in batch]
    table = torch.tensor(rows, pin_memory=batch[0].is_cuda).to(batch[0].device, non_blocking=True)
    programs = min(_MOST_PROGRAMS, 1 + max(count for _, count in rows) // (4 * _ROWS.value * _WIDTH.value))
    totals = table.new_zeros(len(batch))
    with torch.cuda.device_of(table):
        _add_rows[len(batch), programs](table, totals, num_warps=8)
    return totals
