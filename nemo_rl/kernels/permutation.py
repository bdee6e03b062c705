"""MoE token permutation and its inverse. A token's copies are summed in a fixed order, without atomics."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_rl.kernels import backend


@dataclass(frozen=True)
class Permutation:
    """Sorts the (token, choice) pairs by expert."""

    order: Tensor  # [pairs]: the pairs, sorted
    positions: Tensor  # [tokens, choices]: the row of each pair
    counts: Tensor  # [experts]: their rows, padding included
    padding: Tensor | None = None  # the rows that hold no pair

    @classmethod
    def of(cls, choices: Tensor, experts: int) -> "Permutation":
        ordered, order = choices.flatten().sort(stable=True)
        positions = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        # bincount would wait for the device.
        bounds = torch.searchsorted(ordered, torch.arange(experts + 1, device=order.device))
        return cls(order, positions.view(choices.shape), bounds.diff())

    def aligned(self, multiple: int) -> "Permutation":
        """Pads each expert's rows to a multiple. The last takes the rest, so that the host knows the total."""
        if multiple == 1:
            return self
        pairs, ends = len(self.order), self.counts.cumsum(0)
        spare = (pairs + len(ends) * (multiple - 1)) // multiple * multiple - pairs
        added = -self.counts % multiple
        added[-1] += spare - added.sum()
        through = added.cumsum(0)
        positions = self.positions + (through - added)[torch.searchsorted(ends, self.positions, right=True)]
        rows = torch.arange(spare, device=ends.device)
        padding = rows + ends[torch.searchsorted(through, rows, right=True)]
        return Permutation(self.order, positions, self.counts + added, padding)

    @property
    def rows(self) -> int:
        return len(self.order) + (0 if self.padding is None else len(self.padding))

    def spread(self, values: Tensor) -> Tensor:
        """Moves one value for each pair, [tokens, choices], to [rows, 1]."""
        return values.new_zeros(self.rows).scatter(0, self.positions.flatten(), values.flatten())[:, None]

    def permute(self, tokens: Tensor) -> Tensor:
        """Copies [tokens, width] to [rows, width], with zeros as padding."""
        return _Permute.apply(tokens, self, True)

    def unpermute(self, pairs: Tensor) -> Tensor:
        """Sums each token's pairs, from [rows, width] to [tokens, width]."""
        return _Permute.apply(pairs, self, False)


class _Permute(torch.autograd.Function):
    """Each direction is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, permutation: Permutation, permuting: bool) -> Tensor:
        ctx.permutation, ctx.permuting = permutation, permuting
        positions = permutation.positions
        if backend.is_fused("permutation", rows.device):
            from nemo_rl.kernels.permutation_triton import permute_fused

            out = permute_fused(rows, positions, permutation.rows, permuting)
        elif permuting:
            out = rows.new_empty(permutation.rows, rows.shape[1]).index_put_((positions,), rows[:, None])
        else:
            out = rows.index_select(0, positions.flatten()).unflatten(0, positions.shape).sum(1)
        return out.index_fill_(0, permutation.padding, 0) if permuting and permutation.padding is not None else out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Permute.apply(gradient, ctx.permutation, not ctx.permuting), None, None
