"""Adam, Muon, SGD and SignSGD, with moments of either type and any kind of weight decay.

A rule turns the gradient, in place, into a direction. The weights then move by the learning rate against it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from nemo_rl.config.schema.optimizer import OptimizerConfig, Rule
from nemo_rl.planning.memory import UPDATED_AT_ONCE
from nemo_rl.planning.parameters import is_matrix
from nemo_rl.policy.compat.adam import Ownership
from nemo_rl.policy.layers.mesh import Axis
from nemo_rl.policy.optim.newton_schulz import muon_update
from nemo_rl.policy.optim.rounding import noise_for, round_stochastically
from nemo_rl.policy.optim.whole_matrices import ElementRange, WholeMatrices
from nemo_rl.policy.shards import Shard, shards_of


@dataclass(frozen=True, eq=False)
class _Slice:
    """What this rank updates of one parameter."""

    own: Ownership
    shards: list[Shard]
    rule: Rule
    moments: list[Tensor]
    group: dict[str, Any]  # torch's parameter group, whose rates the schedule sets

    @property
    def gradient(self) -> Tensor:
        assert self.own.main.grad is not None
        return self.own.main.grad.view(-1)

    def chunks(self) -> list[slice]:
        """They bound the temporary memory."""
        return [slice(start, start + UPDATED_AT_ONCE) for start in range(0, len(self.own.span), UPDATED_AT_ONCE)]


def holds_matrices(own: Ownership) -> bool:
    return all(is_matrix(shard.weight) for shard in shards_of(own.parameter))


class Rules:
    def __init__(self, owned: Sequence[Ownership], moments: Sequence[list[Tensor]], config: OptimizerConfig) -> None:
        self._config = config
        adams = {own.adam for own in owned}
        groups = {main: group for adam in adams for group in adam.param_groups for main in group["params"]}
        self._slices = [
            _Slice(own, shards_of(own.parameter), config.rule(holds_matrices(own)), kept, groups[own.main])
            for own, kept in zip(owned, moments, strict=True)
        ]
        self._runs: dict[ElementRange, tuple[_Slice, int]] = {}  # with where each starts in the slice
        for part in (own for own in self._slices if own.rule == "muon"):
            for shard in part.shards:
                if span := shard.overlap(part.own.span):
                    self._runs[ElementRange.of(shard, span)] = part, shard.start + span.start - part.own.span.start
        self._matrices = None
        if config.optimizer == "muon":
            stage = Axis.of(parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True))
            device = torch.device(torch.cuda.current_device())  # on a CPU rank, compat/cpu.py answers
            self._matrices = WholeMatrices(list(self._runs), stage, device)

    @torch.no_grad()
    def apply(self, update: int) -> None:
        """Updates count from 1. The gradients are reduced and clipped, and this overwrites them."""
        for part in self._slices:
            for chunk in part.chunks():
                self._find_direction(part, chunk, update)
        if self._matrices:
            momenta = {run: part.gradient[start : start + len(run.span)] for run, (part, start) in self._runs.items()}
            self._matrices.transform(momenta, partial(muon_update, config=self._config))
        for part in self._slices:
            for chunk in part.chunks():
                self._descend(part.own.main.view(-1)[chunk], part.gradient[chunk], part.group)

    def _find_direction(self, part: _Slice, chunk: slice, update: int) -> None:
        gradient, stored = part.gradient[chunk], [moment.view(-1)[chunk] for moment in part.moments]
        if not self._config.decouples_decay:
            gradient.add_(part.own.main.view(-1)[chunk], alpha=part.group["weight_decay"])
        moments = [moment.to(gradient.device).float() for moment in stored]
        match part.rule:
            case "adam":
                _adam(gradient, moments, part.group, update)
            case "muon":
                _average(gradient, moments[0], self._config.muon_momentum, self._config.muon_nesterov)
            case "sgd" if moments:
                gradient.copy_(moments[0].mul_(self._config.sgd_momentum).add_(gradient))
            case "sign":
                gradient.sign_()
        if any(moment.dtype == torch.bfloat16 for moment in stored):
            noise = noise_for(part.shards, part.own.span[chunk], update)
        for index, (target, moment) in enumerate(zip(stored, moments, strict=True)):
            if target is not moment:
                target.copy_(round_stochastically(moment, noise[index]) if target.dtype == torch.bfloat16 else moment)

    def _descend(self, weights: Tensor, direction: Tensor, group: dict[str, Any]) -> None:
        decay = group["lr"] * group["weight_decay"] * self._config.decouples_decay
        if decay and self._config.cautious_weight_decay:
            weights.addcmul_(weights, (direction * weights).ge_(0), value=-decay)
        elif decay:
            weights.mul_(1 - decay)
        weights.add_(direction, alpha=-group["lr"])


def _adam(gradient: Tensor, moments: list[Tensor], group: dict[str, Any], update: int) -> None:
    (first, second), (beta1, beta2) = moments, group["betas"]
    first.lerp_(gradient, 1 - beta1)
    second.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    scale = second.div(1 - beta2**update).sqrt_().add_(group["eps"]).mul_(1 - beta1**update)
    torch.div(first, scale, out=gradient)


def _average(gradient: Tensor, momentum: Tensor, beta: float, looks_ahead: bool) -> None:
    momentum.lerp_(gradient, 1 - beta)
    if looks_ahead:
        gradient.lerp_(momentum, beta)
    else:
        gradient.copy_(momentum)
