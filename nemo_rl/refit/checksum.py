"""Checksums that change when a value changes or moves. Both ends of a refit use the same kind of device."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import xxhash
from torch import Tensor

from nemo_rl.models.lora import is_factor
from nemo_rl.refit.table import Integers

Digests = dict[str, int]  # by block of the model
ADAPTER = "adapter tensors"  # one block, since an engine replaces them all at once
_LAYER = re.compile(r"\blayers\.(\d+)\.")


@dataclass(frozen=True)
class PieceChecksums:
    pieces: Integers  # their numbers in the table
    sums: Integers


def checksums(tensors: Iterable[Tensor], device: torch.device) -> list[int]:
    return start_checksums(tensors, device).tolist()


def start_checksums(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """Does not wait for a GPU, which holds the result."""
    contiguous = (tensor.to(device).contiguous() for tensor in tensors)
    if device.type == "cpu":
        # Not `.numpy()`, which would fix the storage's size for good, and offloading resizes it.
        arrays = (np.from_dlpack(tensor.detach().view(-1).view(torch.uint8)) for tensor in contiguous)
        return torch.tensor([xxhash.xxh3_64_intdigest(array.data) >> 1 for array in arrays], dtype=torch.int64)

    from nemo_rl.refit.checksum_triton import positional_sums

    return positional_sums(contiguous)


def digests(named_checksums: Iterable[tuple[str, int]]) -> Digests:
    """Combines checksums by block, since an engine's parameter names agree with ours only that far."""
    blocks: Digests = {}
    for name, checksum in named_checksums:
        block = _block_of(name)
        blocks[block] = hash((blocks.get(block, 0), checksum))
    return blocks


@cache
def _block_of(name: str) -> str:
    """The block's name as an error shows it. A layer's norms count with its attention."""
    if is_factor(name):
        return ADAPTER
    if layer := _LAYER.search(name):
        part = "MLP" if ".mlp." in name else "indexer" if ".indexer." in name else "attention"
        return f"weights in layer {layer[1]}'s {part}"
    return "weights outside the layers"
