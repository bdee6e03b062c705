"""Products with a frozen matrix that is held in FP8 or in 4 bits. The activations keep their precision."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_rl.kernels import backend
from nemo_rl.kernels.fp8 import product
from nemo_rl.models.quantised import Form

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # the fourth bit is the sign
# What each code of 4 bits stands for. NF4's levels are quantiles of a normal distribution (Dettmers et al., 2023).
LEVELS: dict[Form, tuple[float, ...]] = {
    "int4": tuple(range(-8, 8)),
    "mxfp4": (*_E2M1, *(-value for value in _E2M1)),
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
}


@dataclass(frozen=True)
class QuantisedMatrix:
    """A matrix, or one for each expert. Every row has scales of its own, so rows can be sharded and stacked freely."""

    form: Form
    values: Tensor  # uint8. FP8: e4m3's bits, [.., rows, columns]. Otherwise [.., rows, columns / 2], low bits first.
    scales: Tensor  # floating, [.., rows, groups]: a row's columns are divided evenly among its groups

    @property
    def columns(self) -> int:
        return self.values.shape[-1] * (1 if self.form == "fp8" else 2)

    @property
    def group(self) -> int:
        """The columns that share a scale. The kernels need a power of two."""
        return self.columns // self.scales.shape[-1]

    def dequantised(self, dtype: torch.dtype) -> Tensor:
        """Each level is multiplied by its scale in float32, and rounded once."""
        if backend.is_fused("quantised", self.values.device):
            from nemo_rl.kernels.quantised_triton import dequantise_fused

            return dequantise_fused(self, dtype)
        if self.form == "fp8":
            levels = self.values.view(torch.float8_e4m3fn).float()
        else:
            codes = torch.stack([self.values & 15, self.values >> 4], -1).flatten(-2)
            levels = torch.tensor(LEVELS[self.form], dtype=torch.float32, device=codes.device)[codes.int()]
        return (levels.unflatten(-1, (-1, self.group)) * self.scales[..., None].float()).flatten(-2).to(dtype)


def quantised_product(x: Tensor, matrix: QuantisedMatrix, ends: Tensor | None = None) -> Tensor:
    """`x @ matrix.T`. With experts, the tokens are sorted by expert, and `ends` says where each expert's stop."""
    return _Product.apply(x, matrix, ends)


class _Product(torch.autograd.Function):
    """Dequantises the matrix for each product, which is faster than doing so inside it (docs/quantised-base.md)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: QuantisedMatrix, ends: Tensor | None) -> Tensor:
        ctx.matrix, ctx.ends = matrix, ends
        return product(x, matrix.dequantised(x.dtype).mT, ends)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return product(d_out.contiguous(), ctx.matrix.dequantised(d_out.dtype), ctx.ends), None, None
