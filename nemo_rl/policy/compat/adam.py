"""Adam's state under Megatron's optimizers, which without Transformer Engine can neither name it nor offload it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor, nn
from torch.optim.adamw import adamw

from nemo_rl.planning.memory import STREAMED_AT_ONCE


@dataclass(frozen=True, eq=False)
class Ownership:
    """This rank updates elements `span` of the flattened `parameter`, through `main`."""

    parameter: nn.Parameter
    span: range
    main: Tensor
    adam: torch.optim.Optimizer


def ownerships(optimizer: Any, parameters: list[nn.Parameter]) -> Iterator[Ownership]:
    for part in optimizer.chained_optimizers:
        if part.is_stub_optimizer:
            continue
        if isinstance(part, DistributedOptimizer):
            for parameter, (group, index) in part.model_param_group_index_map.items():
                span, main = (
                    part._get_model_param_range_map(parameter)["param"],
                    part.param_groups[group]["params"][index],
                )
                yield Ownership(parameter, range(span.start, span.end), main, part.optimizer)
            continue
        updated = {main for group in part.param_groups for main in group["params"]}
        for parameter in parameters:
            if (main := vars(parameter).get("main_param", parameter)) in updated:
                yield Ownership(parameter, range(parameter.numel()), main, part.optimizer)


def replace_update(optimizer: Any, update: Callable[[], None]) -> None:
    """`update` runs in place of Adam, once on every rank. Megatron still clips before it, and gathers weights after."""
    if isinstance(optimizer, torch.optim.Optimizer):
        vars(optimizer)["step"] = update
        return
    for part in optimizer.chained_optimizers:
        if not part.is_stub_optimizer:
            vars(part.optimizer)["step"] = lambda: None
    gather_weights = optimizer.step_with_ready_grads

    def step() -> Any:
        update()
        return gather_weights()

    optimizer.step_with_ready_grads = step


@torch.no_grad()
def step_wherever_the_moments_are(adam: torch.optim.Optimizer) -> None:
    """torch's fused AdamW. Moments that live on the host visit the device a chunk at a time."""
    for group in adam.param_groups:
        resident = []
        for main in group["params"]:
            state = adam.state[main]
            tensors = (main, main.grad, state["exp_avg"], state["exp_avg_sq"])
            if state["exp_avg"].device == main.device:
                resident.append((*tensors, state["step"]))
                continue
            for weights, gradient, *moments in zip(*(t.view(-1).split(STREAMED_AT_ONCE) for t in tensors), strict=True):
                visiting = [moment.to(main.device) for moment in moments]
                _update([(weights, gradient, *visiting, state["step"].clone())], group)
                torch._foreach_copy_(moments, visiting)
            state["step"] += 1
        if resident:
            _update(resident, group)


def _update(entries: list[tuple[Any, ...]], group: dict[str, Any]) -> None:
    weights, gradients, first, second, steps = map(list, zip(*entries, strict=True))
    settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    adamw(
        weights,
        gradients,
        first,
        second,
        [],
        steps,
        fused=True,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        **settings,
    )
