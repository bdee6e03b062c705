"""Gradient accumulation in float32. With mixed dtypes, torch's `add_` moves one element at a time."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = tl.constexpr(2048)


@triton.jit
def _accumulate(Total, Gradient, count):
    offsets = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    gradient = tl.load(Gradient + offsets, offsets < count, 0.0).to(tl.float32)
    if tl.max((gradient != 0).to(tl.int32)) > 0:  # most rows of an embedding get none
        tl.store(Total + offsets, tl.load(Total + offsets, offsets < count) + gradient, offsets < count)


def accumulate(total: Tensor, gradient: Tensor) -> None:
    """Computes `total += gradient`. `total` must be contiguous."""
    _accumulate[triton.cdiv(total.numel(), _BLOCK.value),](total, gradient.contiguous(), total.numel())
