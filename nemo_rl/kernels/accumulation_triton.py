"""Adding a narrower gradient to its float32 sum. Between two types, torch's `add_` moves one element at a time."""

# mypy: disable-error-code="no-untyped-def"
# Triton reads a kernel's annotations as types of its own.

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = tl.constexpr(2048)


@triton.jit
def _accumulate(Total, Gradient, count):
    places = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    gradient = tl.load(Gradient + places, places < count, 0.0).to(tl.float32)
    if tl.max((gradient != 0).to(tl.int32)) > 0:  # most rows of an embedding get none
        tl.store(Total + places, tl.load(Total + places, places < count) + gradient, places < count)


def accumulate(total: Tensor, gradient: Tensor) -> None:
    """`total` is contiguous. The result is that of `total += gradient`."""
    _accumulate[triton.cdiv(total.numel(), _BLOCK.value),](total, gradient.contiguous(), total.numel())
