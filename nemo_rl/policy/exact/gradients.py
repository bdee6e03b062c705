"""Gradients for vLLM's kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nemo_rl.policy.exact import kernels


def differentiable(exact: Callable[[], Tensor], ordinary: Callable[[], Tensor]) -> Tensor:
    """The value of `exact` with the gradient of `ordinary`, which is the same function of the same tensors.

    They differ only in rounding. A pass without gradients does not run `ordinary`.
    """
    return _ExactValue.apply(ordinary(), exact) if torch.is_grad_enabled() else exact()


class _ExactValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ordinary: Tensor, exact: Callable[[], Tensor]) -> Tensor:
        return exact()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class ExactProduct(torch.autograd.Function):
    """A linear layer. Its gradients need no second product in the forward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return kernels.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            gradient @ weight if for_x else None,
            gradient.T @ x if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )
