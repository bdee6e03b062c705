"""Checksums that change when a value changes or moves. Both ends of a refit use the same kind of device."""

from collections.abc import Iterable

import numpy as np
import torch
import xxhash
from torch import Tensor


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Waits for the device once, not once a tensor."""
    sums = [_checksum(tensor.detach().contiguous().view(-1).view(torch.uint8)) for tensor in tensors]
    return torch.stack(sums).tolist() if sums else []


def _checksum(data: Tensor) -> Tensor:
    if not data.is_cuda:
        # Not `.numpy()`, which would fix the storage's size for good, and offloading resizes it.
        return torch.tensor(xxhash.xxh3_64_intdigest(np.from_dlpack(data).data) >> 1)

    from nemo_rl.refit.checksum_triton import positional_sum

    return positional_sum(data)
