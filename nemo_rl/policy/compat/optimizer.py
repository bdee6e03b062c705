"""Patches to Megatron's optimizers. Without Transformer Engine they clip slowly, and cannot name or offload state."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.optimizer import clip_grads
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor, nn

_CPU_CHUNK = 1 << 16  # torch's CPU norm loses digits over long float32 vectors


@dataclass(frozen=True, eq=False)
class ParameterSlice:
    """The elements `span` of a flattened parameter, which this rank updates."""

    parameter: nn.Parameter
    span: range
    main: Tensor  # their float32 values, which are master weights unless the parameter is float32
    group: dict[str, Any]  # torch's parameter group, in which the schedule sets `lr` and `weight_decay`

    @property
    def gradient(self) -> Tensor:
        assert self.main.grad is not None
        return self.main.grad


def parameter_slices(optimizer: Any, parameters: list[nn.Parameter]) -> Iterator[ParameterSlice]:
    for part in optimizer.chained_optimizers:
        if part.is_stub_optimizer:
            continue
        if isinstance(part, DistributedOptimizer):
            for parameter, (number, index) in part.model_param_group_index_map.items():
                span, group = part._get_model_param_range_map(parameter)["param"], part.param_groups[number]
                yield ParameterSlice(parameter, range(span.start, span.end), group["params"][index], group)
            continue
        groups = {main: group for group in part.param_groups for main in group["params"]}
        for parameter in parameters:
            if (main := vars(parameter).get("main_param", parameter)) in groups:
                yield ParameterSlice(parameter, range(parameter.numel()), main, groups[main])


def replace_update(optimizer: Any, update: Callable[[], None]) -> None:
    """`update` runs in place of Adam, once on every rank. Megatron still clips before it, and gathers weights after.

    A gradient that is not finite is skipped, as Megatron does only under float16. All ranks have the same norm.
    """
    for part in optimizer.chained_optimizers:
        if not part.is_stub_optimizer:
            vars(part.optimizer)["step"] = lambda: None
    measure, gather_weights, norm = optimizer.get_grad_norm, optimizer.step_with_ready_grads, 0.0

    def remember_norm() -> float:
        nonlocal norm
        return (norm := measure())

    def step() -> bool:
        if not math.isfinite(norm):
            return False
        update()
        return gather_weights()

    optimizer.get_grad_norm, optimizer.step_with_ready_grads = remember_norm, step


def batch_gradient_clipping() -> None:
    """Otherwise Megatron's norm waits for the device once a tensor, and its clipping copies each tensor."""
    clip_grads.l2_norm_impl, clip_grads.multi_tensor_scale_impl = _norm, _scale


def _norm(chunk_size: int, flag: Tensor, tensors: list[list[Tensor]], *args: Any) -> tuple[Tensor, None]:
    chunks = [x for tensor in tensors[0] for x in ([tensor] if tensor.is_cuda else tensor.view(-1).split(_CPU_CHUNK))]
    return torch.stack(torch._foreach_norm(chunks)).double().norm().float().reshape(1), None


def _scale(chunk_size: int, flag: Tensor, tensors: list[list[Tensor]], factor: float) -> None:
    torch._foreach_mul_(tensors[0], factor)
