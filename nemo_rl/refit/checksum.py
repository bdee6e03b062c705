"""Checksums that change when a value changes or moves. Both ends of a refit use the same kind of device."""

from collections.abc import Iterable

import numpy as np
import torch
import xxhash
from torch import Tensor


def checksums(tensors: Iterable[Tensor], device: torch.device) -> list[int]:
    contiguous = (tensor.to(device).contiguous() for tensor in tensors)
    if device.type == "cpu":
        return list(map(_hash, contiguous))

    from nemo_rl.refit.checksum_triton import positional_sums

    return positional_sums(contiguous)


def _hash(tensor: Tensor) -> int:
    # Not `.numpy()`, which would fix the storage's size for good, and offloading resizes it.
    return xxhash.xxh3_64_intdigest(np.from_dlpack(tensor.detach().view(-1).view(torch.uint8)).data) >> 1
