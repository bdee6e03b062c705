"""Block-scaled FP8 products, forward and backward.

A weight has a scale for each 128 x 128 block. An activation or a gradient has one for every 128 values along the axis
that the product sums over. Every scale is a power of two, as in vLLM on Hopper. Scaling by a power of two is exact, so
the rounded values hardly depend on where blocks begin, and so on the parallel layout.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels import backend
from nemo_rl.models.fp8 import BLOCK

LARGEST = torch.finfo(torch.float8_e4m3fn).max
LEAST_PEAK = 1e-30  # so that a block of zeros has a scale; gradients can be far smaller than weights


def fp8_product(x: Tensor, weight: Tensor, ends: Tensor | None = None, router_weights: Tensor | None = None) -> Tensor:
    """`x @ weight.T`. With experts, `ends` says where each one's rows stop, which must be at a multiple of 128.

    If the rows have been multiplied by `router_weights`, they are rounded without them, since vLLM applies them later.
    """
    if router_weights is not None:
        router_weights = torch.where(router_weights > 0, router_weights, 1).detach()
    if not is_fused(weight):
        return _RoundedProduct.apply(x, weight, ends, router_weights)

    from nemo_rl.kernels.fp8_deep_gemm import fp8_product_fused

    return fp8_product_fused(x, weight, ends, router_weights)


def is_fused(weight: Tensor) -> bool:
    """DeepGEMM gives only bfloat16."""
    return weight.dtype == torch.bfloat16 and backend.is_fused("fp8", weight.device)


def rounded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """The values that FP8 holds of [.., height, width], with a scale for each block of `rows` by `columns`."""
    height, width = matrix.shape[-2:]
    padded = F.pad(matrix.float(), (0, -width % columns, 0, -height % rows))
    blocks = padded.unflatten(-1, (-1, columns)).unflatten(-3, (padded.shape[-2] // rows, rows))
    mantissas, exponents = (blocks.abs().amax((-3, -1), keepdim=True).clamp(min=LEAST_PEAK) * (1 / LARGEST)).frexp()
    scales = (exponents - (mantissas == 0.5).int()).float().exp2()
    values = (blocks / scales).to(torch.float8_e4m3fn).float() * scales
    return values.reshape(padded.shape)[..., :height, :width].to(matrix.dtype).contiguous()


def product(left: Tensor, right: Tensor, ends: Tensor | None) -> Tensor:
    """`left @ right`, for each expert if there are `ends`."""
    return left @ right if ends is None else torch._grouped_mm(left, right, ends)


class _RoundedProduct(torch.autograd.Function):
    """Rounds the operands as FP8 does, and multiplies them in their own precision."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor | None, router_weights: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, ends)
        factors = 1 if router_weights is None else router_weights
        rows = rounded(x.float() / factors, 1, BLOCK).to(x.dtype)
        return (product(rows, rounded(weight, BLOCK, BLOCK).mT, ends) * factors).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, ends = ctx.saved_tensors
        d_x = d_weight = None
        if ctx.needs_input_grad[0]:
            d_x = product(rounded(d_out, 1, BLOCK), rounded(weight, BLOCK, BLOCK), ends)
        if ctx.needs_input_grad[1]:
            d_weight = product(rounded(d_out, BLOCK, 1).T, rounded(x, BLOCK, 1), ends)
        return d_x, d_weight, None, None
