"""Every update but plain AdamW: Adam, Muon, SGD and SignSGD, with bfloat16 moments and each kind of weight decay.

A rule turns the gradient, in place, into a direction. The weights then move by the learning rate against it.
"""

from collections.abc import Container
from functools import partial
from itertools import chain
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from nemo_rl.config.schema.optimizer import OptimizerConfig
from nemo_rl.planning.memory import UPDATED_AT_ONCE
from nemo_rl.planning.parameters import is_matrix
from nemo_rl.policy.compat.optimizer import ParameterSlice
from nemo_rl.policy.layers.mesh import Axis
from nemo_rl.policy.optim.adamw import adamw_step
from nemo_rl.policy.optim.newton_schulz import muon_update
from nemo_rl.policy.optim.rounding import noise_for, round_stochastically
from nemo_rl.policy.optim.streaming import chunks_of, streamed
from nemo_rl.policy.optim.whole_matrices import ElementRange, WholeMatrices
from nemo_rl.policy.shards import shards_of


def holds_matrices(part: ParameterSlice) -> bool:
    return all(is_matrix(shard.weight) for shard in shards_of(part.parameter))


class UpdateRules:
    def __init__(
        self, moments: dict[ParameterSlice, list[Tensor]], on_host: Container[ParameterSlice], config: OptimizerConfig
    ) -> None:
        self._moments, self._on_host, self._config = moments, on_host, config
        self._rules = {part: config.rule(holds_matrices(part)) for part in moments}
        self._ranges: dict[ElementRange, tuple[ParameterSlice, int]] = {}  # Muon's, with their starts in their slices
        for part in (p for p in moments if self._rules[p] == "muon"):
            for shard in shards_of(part.parameter):
                if span := shard.overlap(part.span):
                    self._ranges[ElementRange.of(shard, span)] = part, shard.start + span.start - part.span.start
        self._matrices = None
        if config.optimizer == "muon":
            stage = Axis.of(parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True))
            device = torch.device(torch.cuda.current_device())  # on a CPU rank, compat/cpu.py answers
            self._matrices = WholeMatrices(list(self._ranges), stage, device)

    @torch.no_grad()
    def apply(self, update: int) -> None:
        """Updates count from 1. The gradients are reduced and clipped, and this overwrites them."""
        chunks = chunks_of(self._moments, UPDATED_AT_ONCE)  # which bounds the temporary memory
        resident, offloaded = ([c for c in chunks if (c[0] in self._on_host) == kind] for kind in (False, True))
        for part, chunk, moments in chain(resident, streamed(offloaded)):
            self._find_direction(part, chunk, moments, update)
        if self._matrices:
            momenta = {r: part.gradient.view(-1)[start:][: len(r.span)] for r, (part, start) in self._ranges.items()}
            self._matrices.transform(momenta, partial(muon_update, config=self._config))
        for part, chunk, _ in chunks:
            self._descend(part.main.view(-1)[chunk], part.gradient.view(-1)[chunk], part.group)

    def _find_direction(self, part: ParameterSlice, chunk: slice, stored: list[Tensor], update: int) -> None:
        gradient = part.gradient.view(-1)[chunk]
        if not self._config.decouples_decay:
            gradient.add_(part.main.view(-1)[chunk], alpha=part.group["weight_decay"])
        moments = [moment.float() for moment in stored]
        match self._rules[part]:
            case "adam":  # from zero, with a rate of 1 and no decay, AdamW moves by minus its direction
                moved = torch.zeros_like(gradient)
                adamw_step([(moved, gradient, *moments)], part.group | {"lr": 1.0, "weight_decay": 0.0}, update - 1)
                torch.neg(moved, out=gradient)
            case "muon":
                _momentum(gradient, moments[0], self._config.muon_momentum, self._config.muon_nesterov)
            case "sgd" if moments:
                gradient.copy_(moments[0].mul_(self._config.sgd_momentum).add_(gradient))
            case "sign":
                gradient.sign_()
        if any(moment.dtype == torch.bfloat16 for moment in stored):
            noise = noise_for(shards_of(part.parameter), part.span[chunk], update, gradient.device)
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


def _momentum(gradient: Tensor, momentum: Tensor, beta: float, nesterov: bool) -> None:
    momentum.lerp_(gradient, 1 - beta)
    if nesterov:
        gradient.lerp_(momentum, beta)
    else:
        gradient.copy_(momentum)
