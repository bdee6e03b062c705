"""torch's CUDA allocator in a policy rank. Segments that can grow keep uneven micro-batches from fragmenting it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # in the order in which torch reads them


def use_expandable_segments() -> None:
    """Call this before the first allocation. The user's settings come later in the list, and so win."""
    os.environ[_VARIABLES[0]] = ",".join(filter(None, ["expandable_segments:True", _settings()]))
    torch._C._accelerator_setAllocatorSettings(_settings())


@contextmanager
def shareable_allocations() -> Iterator[None]:
    """CUDA IPC cannot share an expandable segment without the right to trace the other process."""
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(_settings())


def _settings() -> str:
    return next(filter(None, map(os.environ.get, _VARIABLES)), "")
