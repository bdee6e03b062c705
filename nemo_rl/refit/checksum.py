"""Checksums that change when a value changes or moves. Both ends of a refit use the same kind of device."""

from collections.abc import Iterable

import numpy as np
import torch
import xxhash
from torch import Tensor

_WIDTH, _ROWS_AT_ONCE = 4096, 4096


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Waits for the device once, not once a tensor."""
    sums = [positional_sum(t) if t.is_cuda else torch.tensor(_hash(t)) for t in map(_as_bytes, tensors)]
    return torch.stack(sums).tolist() if sums else []


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _hash(data: Tensor) -> int:
    # Not `.numpy()`, which would fix the storage's size for good, and offloading resizes it.
    return xxhash.xxh3_64_intdigest(np.from_dlpack(data).data) >> 1


def positional_sum(data: Tensor) -> Tensor:
    """The sum, modulo 2^64, of each 32-bit word times odd factors for its row and its column."""
    if len(data) % 4 or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(-len(data) % 4)])
    words = data.view(torch.int32)
    whole = len(words) - len(words) % _WIDTH
    columns = _factors(0, _WIDTH, data.device)
    rows = [(block * columns).sum(1) for block in words[:whole].view(-1, _WIDTH).split(_ROWS_AT_ONCE)]
    row_sums = torch.cat([*rows, (words[whole:] * columns[: len(words) - whole]).sum(0, keepdim=True)])
    return (row_sums * _factors(_WIDTH, len(row_sums), data.device)).sum()


def _factors(start: int, count: int, device: torch.device) -> Tensor:
    """Scrambled, since with factors linear in the position two opposite moves would cancel."""
    mixed = torch.arange(start + 1, start + count + 1, device=device) * 0x2545F4914F6CDD1D
    return ((mixed ^ (mixed >> 29)) * 0x369DEA0F31A53F85) | 1
