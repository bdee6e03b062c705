"""Views of a buffer of bytes, and many copies in few kernel launches."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor


def view(buffer: Tensor, offset: int, shape: tuple[int, ...], dtype: str) -> Tensor:
    kind = getattr(torch, dtype)
    return buffer[offset : offset + math.prod(shape) * kind.itemsize].view(kind).view(shape)


def cut(tensor: Tensor, pieces: int, axis: int) -> tuple[Tensor, ...]:
    return tensor.chunk(pieces, axis) if pieces > 1 else (tensor,)


def copy_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copies each source to its target. One launch takes many pairs, if all are contiguous and of one type."""
    alike = defaultdict[torch.dtype, list[tuple[Tensor, Tensor]]](list)
    for target, source in pairs:
        if not (target.dtype == source.dtype and target.is_contiguous() and source.is_contiguous()):
            target.copy_(source)
        elif target.itemsize == 1:  # FP8 then needs no kernel of its own
            alike[torch.uint8].append((target.view(torch.uint8), source.view(torch.uint8)))
        else:
            alike[target.dtype].append((target, source))
    for own in alike.values():
        targets, sources = zip(*own, strict=True)
        torch._foreach_copy_(targets, sources)
