"""A matrix product, of one matrix or of one for each expert, with a place for a low-rank adapter."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_RANK_MULTIPLE = 8  # a grouped product wants rows of whole 16 bytes


class LoraFactors(nn.Module):
    """The factors of the targets in one fused matrix, stacked by rows. They are float32, and rounded as they are used.

    A factor without the experts' axis is shared by all of them.
    """

    def __init__(self, a: Tensor, b: Tensor, spans: Sequence[range], outputs: int, scale: float, merged: bool) -> None:
        """`spans` has the rows of the fused matrix that each target is."""
        super().__init__()
        self.lora_A, self.lora_B = nn.Parameter(a), nn.Parameter(b)
        self._spans, self._outputs, self._scale = spans, outputs, scale
        self.merged, self.enabled = merged, True

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """[.., ranks, inputs] and [.., outputs, ranks]: one pair for all targets, the second block-diagonal."""
        a, b, rank = self.lora_A.to(dtype), self.lora_B.to(dtype) * self._scale, self.lora_B.shape[-1]
        padding = -a.shape[-2] % _RANK_MULTIPLE
        if not padding and self._spans == [range(self._outputs)]:
            return a, b
        blocks = b.new_zeros(*b.shape[:-2], self._outputs, a.shape[-2] + padding)
        for index, (span, own) in enumerate(zip(self._spans, b.split(list(map(len, self._spans)), -2), strict=True)):
            blocks[..., span.start : span.stop, index * rank : (index + 1) * rank] = own
        return F.pad(a, (0, 0, 0, padding)) if padding else a, blocks

    def added_to(self, weight: Tensor) -> Tensor:
        """Added in float32 and rounded once. An engine that cannot adapt the matrix is sent this very result."""
        if not self.enabled:
            return weight
        a, b = self.factors(torch.float32)
        return (b @ a + weight).to(weight.dtype)


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False, experts: int | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty((experts, outputs, inputs) if experts else (outputs, inputs)))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.adapter: LoraFactors | None = None

    def matrix(self) -> Tensor:
        """For code that computes with the matrix itself. Only a module that is always merged may be used so."""
        assert self.adapter is None or self.adapter.merged
        return self.adapter.added_to(self.weight) if self.adapter else self.weight

    def forward(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        """With experts, the rows are sorted by expert, and `ends` says where each one's stop."""
        if self.adapter is None or self.adapter.merged:
            return _product(x, self.matrix(), ends, self.bias)
        if not self.adapter.enabled:
            return _product(x, self.weight, ends, self.bias)
        a, b = self.adapter.factors(x.dtype)
        # The large product comes last, so that a block's recomputation can stop short of it.
        out = _product(_product(x, a, ends), b, ends, self.bias)
        return out.addmm_(x, self.weight.T) if ends is None else out.add_(_product(x, self.weight, ends))


def _product(x: Tensor, matrix: Tensor, ends: Tensor | None, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, matrix, bias) if matrix.dim() == 2 else torch._grouped_mm(x, matrix.transpose(1, 2), ends)
