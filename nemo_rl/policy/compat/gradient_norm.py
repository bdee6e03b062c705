"""Without Transformer Engine, Megatron's norm waits for the device once a tensor, and its clipping copies each one."""

import math
from typing import Any

import torch
from megatron.core.optimizer import clip_grads
from torch import Tensor

_CPU_RUN = 1 << 16  # torch's CPU norm loses digits over long float32 runs


def _norm(chunk_size: int, flag: Tensor, tensors: list[list[Tensor]], *args: Any) -> tuple[Tensor, None]:
    runs = [run for tensor in tensors[0] for run in ([tensor] if tensor.is_cuda else tensor.view(-1).split(_CPU_RUN))]
    return torch.stack(torch._foreach_norm(runs)).double().norm().float().reshape(1), None


def _scale(chunk_size: int, flag: Tensor, tensors: list[list[Tensor]], factor: float) -> None:
    torch._foreach_mul_(tensors[0], factor)


def batch_gradient_clipping() -> None:
    clip_grads.l2_norm_impl, clip_grads.multi_tensor_scale_impl = _norm, _scale


def skip_updates_that_are_not_finite(optimizer: Any) -> None:
    """Megatron does so only under float16. The norm is of the whole model, so every rank decides alike."""
    measure, apply, norm = optimizer.get_grad_norm, optimizer.step_with_ready_grads, 0.0

    def remembered() -> float:
        nonlocal norm
        return (norm := measure())

    optimizer.get_grad_norm, optimizer.step_with_ready_grads = remembered, lambda: math.isfinite(norm) and apply()
