"""Moving tokens to their experts and back. A token's copies are summed in a fixed order, without atomics."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_rl.kernels import backend


@dataclass(frozen=True)
class Permutation:
    """Sorts the (token, choice) pairs by expert."""

    order: Tensor  # [pairs]: the pair at each sorted place
    places: Tensor  # [tokens, choices]: the sorted place of each pair
    counts: Tensor  # [experts]

    @classmethod
    def of(cls, choices: Tensor, experts: int) -> "Permutation":
        ordered, order = choices.flatten().sort(stable=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        # bincount would wait for the device.
        bounds = torch.searchsorted(ordered, torch.arange(experts + 1, device=order.device))
        return cls(order, places.view(choices.shape), bounds.diff())

    def spread(self, tokens: Tensor) -> Tensor:
        """[tokens, width] to [pairs, width]."""
        pairs: Tensor = _Move.apply(tokens, self, True)
        return pairs

    def collect(self, pairs: Tensor) -> Tensor:
        """[pairs, width] to [tokens, width], summing each token's pairs."""
        tokens: Tensor = _Move.apply(pairs, self, False)
        return tokens


class _Move(torch.autograd.Function):
    """Each direction is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, permutation: Permutation, spreading: bool) -> Tensor:
        ctx.permutation, ctx.spreading = permutation, spreading
        if backend.is_fused("permutation", rows.device):
            from nemo_rl.kernels.permutation_triton import move_fused

            return move_fused(rows, permutation.places, spreading)
        if spreading:
            return rows.index_select(0, permutation.order // permutation.places.shape[1])
        return rows.index_select(0, permutation.places.flatten()).unflatten(0, permutation.places.shape).sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Move.apply(gradient, ctx.permutation, not ctx.spreading), None, None
