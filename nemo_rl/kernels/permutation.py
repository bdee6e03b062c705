"""MoE token permutation and its inverse. A token's copies are summed in a fixed order, without atomics."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_rl.kernels import backend


@dataclass(frozen=True)
class Permutation:
    """Sorts the (token, choice) pairs by expert."""

    order: Tensor  # [pairs]: the pair at each sorted position
    positions: Tensor  # [tokens, choices]: the sorted position of each pair
    counts: Tensor  # [experts]

    @classmethod
    def of(cls, choices: Tensor, experts: int) -> "Permutation":
        ordered, order = choices.flatten().sort(stable=True)
        positions = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        # bincount would wait for the device.
        bounds = torch.searchsorted(ordered, torch.arange(experts + 1, device=order.device))
        return cls(order, positions.view(choices.shape), bounds.diff())

    def permute(self, tokens: Tensor) -> Tensor:
        """Copies [tokens, width] to [pairs, width]."""
        return _Permute.apply(tokens, self, True)

    def unpermute(self, pairs: Tensor) -> Tensor:
        """Sums each token's pairs, from [pairs, width] to [tokens, width]."""
        return _Permute.apply(pairs, self, False)


class _Permute(torch.autograd.Function):
    """Each direction is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, permutation: Permutation, permuting: bool) -> Tensor:
        ctx.permutation, ctx.permuting = permutation, permuting
        if backend.is_fused("permutation", rows.device):
            from nemo_rl.kernels.permutation_triton import permute_fused

            return permute_fused(rows, permutation.positions, permuting)
        if permuting:
            return rows.index_select(0, permutation.order // permutation.positions.shape[1])
        return rows.index_select(0, permutation.positions.flatten()).unflatten(0, permutation.positions.shape).sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Permute.apply(gradient, ctx.permutation, not ctx.permuting), None, None
