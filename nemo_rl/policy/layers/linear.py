"""A linear layer, with one matrix or one for each expert, and an optional LoRA adapter."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nemo_rl.policy.layers.quantised_weight import QuantisedWeight, matrix_product

# Of the input, the weight, the experts' `ends`, and the router's weights.
Product = Callable[[Tensor, Tensor, Tensor | None, Tensor | None], Tensor]
_RANK_MULTIPLE = 8  # a grouped GEMM needs rows of a multiple of 16 bytes


class LoraFactors(nn.Module):
    """LoRA's A and B for the targets in one fused matrix, stacked by rows. They are float32, and are rounded in use.

    A factor without the experts' axis is shared by all experts.
    """

    def __init__(self, a: Tensor, b: Tensor, spans: Sequence[range], outputs: int, scale: float, merged: bool) -> None:
        """`spans` has each target's rows in the fused matrix."""
        super().__init__()
        self.lora_A, self.lora_B = nn.Parameter(a), nn.Parameter(b)
        self._spans, self._outputs, self._scale = spans, outputs, scale
        self.merged, self.enabled = merged, True

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Returns one pair for all targets: A is [.., ranks, inputs], and B is block-diagonal, [.., outputs, ranks]."""
        a, b, rank = self.lora_A.to(dtype), self.lora_B.to(dtype) * self._scale, self.lora_B.shape[-1]
        padding = -a.shape[-2] % _RANK_MULTIPLE
        if not padding and self._spans == [range(self._outputs)]:
            return a, b
        blocks = b.new_zeros(*b.shape[:-2], self._outputs, a.shape[-2] + padding)
        for index, (span, part) in enumerate(zip(self._spans, b.split(list(map(len, self._spans)), -2), strict=True)):
            blocks[..., span.start : span.stop, index * rank : (index + 1) * rank] = part
        return F.pad(a, (0, 0, 0, padding)) if padding else a, blocks

    def added_to(self, weight: Tensor) -> Tensor:
        """Returns `weight + B @ A`, added in float32. An engine that cannot adapt the matrix is sent this result."""
        if not self.enabled:
            return weight
        a, b = self.factors(torch.float32)
        return (b @ a + weight).to(weight.dtype)


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False, experts: int | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty((experts, outputs, inputs) if experts else (outputs, inputs)))
        self.quantised: QuantisedWeight | None = None  # if it is set, there is no `weight`
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.adapter: LoraFactors | None = None
        self.product: Product | None = None  # takes the place of torch's product with the weight
        self.rounding: Callable[[Tensor], Tensor] | None = None  # applied to the weight before any use

    def matrix(self) -> Tensor:
        """The weight with its adapter merged in. Only a module that is always merged may be used this way."""
        assert self.adapter is None or self.adapter.merged
        return self.adapter.added_to(self._values()) if self.adapter else self._values()

    def forward(self, x: Tensor, ends: Tensor | None = None, router_weights: Tensor | None = None) -> Tensor:
        """With experts, the tokens are sorted by expert, and `ends` says where each expert's tokens stop.

        `router_weights` are those that the rows of `x` have been multiplied by.
        """
        if not (self.adapter and self.adapter.enabled):
            return self._times_weight(x, ends, router_weights, self.bias)
        if self.adapter.merged and self.quantised:  # recomputed, or every layer's dequantised matrix would be kept
            return checkpoint(
                self._times_matrix, x, ends, router_weights, use_reentrant=False, preserve_rng_state=False
            )
        if self.adapter.merged:
            return self._times_matrix(x, ends, router_weights)
        a, b = self.adapter.factors(x.dtype)
        # The large product comes last, so that a block's recomputation can stop short of it.
        out = matrix_product(matrix_product(x, a, ends), b, ends, self.bias)
        if ends is None and not (self.product or self.quantised):
            return out.addmm_(x, self._values().T)
        return out.add_(self._times_weight(x, ends, router_weights, None))

    def _values(self) -> Tensor:
        if self.quantised:
            return self.quantised.dequantised()
        return self.rounding(self.weight) if self.rounding else self.weight

    def _times_weight(
        self, x: Tensor, ends: Tensor | None, router_weights: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        if self.quantised and not self.product:
            return _plus(self.quantised.times(x, ends), bias)
        return self._times(x, self._values(), ends, router_weights, bias)

    def _times_matrix(self, x: Tensor, ends: Tensor | None, router_weights: Tensor | None) -> Tensor:
        return self._times(x, self.matrix(), ends, router_weights, self.bias)

    def _times(
        self, x: Tensor, weight: Tensor, ends: Tensor | None, router_weights: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        if self.product:
            return _plus(self.product(x, weight, ends, router_weights), bias)
        return matrix_product(x, weight, ends, bias)


def _plus(out: Tensor, bias: Tensor | None) -> Tensor:
    return out if bias is None else out + bias
