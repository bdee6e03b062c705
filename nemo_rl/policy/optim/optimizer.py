"""The optimizer's state, wherever it is kept, and the schedule of its learning rate and weight decay."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor, nn

from nemo_rl.checkpointing.checkpoint import MASTER, MOMENTS
from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.config.schema.optimizer import OptimizerConfig
from nemo_rl.distributed.offloading import Offloader
from nemo_rl.policy.compat.adam import Ownership, replace_update, step_wherever_the_moments_are
from nemo_rl.policy.optim.rules import Rules, holds_matrices
from nemo_rl.policy.spec import Update


@dataclass(frozen=True, eq=False)
class State:
    """For elements `span` of a flattened parameter: its moments, and its master weights if it is not float32."""

    span: range
    tensors: dict[str, Tensor]
    step: Tensor  # for torch's fused AdamW

    @property
    def moments(self) -> list[Tensor]:
        return [self.tensors[name] for name in MOMENTS if name in self.tensors]


class Optimizer(ABC):
    module: Any  # the model as the pipeline's schedule is to call it

    def __init__(self, scheduled: Any, owned: list[Ownership], config: MegatronConfig, is_sharded: bool) -> None:
        """`scheduled` is torch's AdamW, or Megatron's optimizer. From here on its `step` follows the config's rule."""
        settings, schedule = config.optimizer, config.scheduler
        self.is_sharded, self.updates = is_sharded, 0
        self.state: dict[nn.Parameter, State] = {}
        self._create_state(owned, settings)
        if settings.is_plain_adamw:
            for own in owned:
                state = self.state[own.parameter]
                first, second = state.moments
                own.adam.state[own.main] = {"step": state.step, "exp_avg": first, "exp_avg_sq": second}
                vars(own.adam)["step"] = partial(step_wherever_the_moments_are, own.adam)
        else:
            rules = Rules(owned, [self.state[own.parameter].moments for own in owned], settings)
            replace_update(scheduled, lambda: rules.apply(self.updates + 1))
        self._schedule = OptimizerParamScheduler(
            scheduled,
            init_lr=min(schedule.lr_warmup_init, settings.lr),
            max_lr=settings.lr,
            min_lr=min(settings.min_lr, settings.lr),
            lr_warmup_steps=schedule.lr_warmup_iters,
            lr_decay_steps=max(schedule.lr_decay_iters, schedule.lr_warmup_iters + 1),
            lr_decay_style=schedule.lr_decay_style,
            start_wd=schedule.start_weight_decay,
            end_wd=schedule.end_weight_decay,
            wd_incr_steps=schedule.lr_decay_iters,
            wd_incr_style=schedule.weight_decay_incr_style,
        )

    def prepare_backward(self) -> None:  # noqa: B027
        """Gradients accumulate from here until `step`."""

    @abstractmethod
    def reduce_gradients(self) -> None:
        """Sums them over each parameter's replicas."""

    @abstractmethod
    def _apply(self) -> float:
        """Clips, updates and clears. The result is the gradient's norm; unless that is finite, it only clears."""

    def step(self, training_step: int) -> Update:
        """The schedule is a function of the step, counted from 1, however many updates that step has."""
        self._schedule.step(training_step - 1 - self._schedule.num_steps)
        with self.state_on_device():
            grad_norm = self._apply()
        self.updates += math.isfinite(grad_norm)
        return Update(grad_norm, self._schedule.get_lr({}), self._schedule.get_wd())

    def restart(self, updates: int) -> None:
        """From the model's current weights, with empty moments, as if after so many updates."""
        self.updates = updates
        for state in self.state.values():
            state.step.fill_(updates)
            for moment in state.moments:
                moment.zero_()

    @contextmanager
    def state_on_device(self) -> Iterator[None]:
        """Around every use of `state`, which may still be on its way back. Offloaded moments stay on the host."""
        self.resident.fetch()
        self._offloaded_masters.fetch()
        try:
            yield
        finally:
            self._offloaded_masters.park()

    def _create_state(self, owned: list[Ownership], config: OptimizerConfig) -> None:
        """Now and not at the first update, so that a checkpoint has somewhere to load into."""
        masters = [{} if own.parameter.dtype == torch.float32 else {MASTER: own.main.detach()} for own in owned]
        for_muon = [config.optimizer == "muon" and holds_matrices(own) for own in owned]
        sizes = [
            len(own.span) * (4 * len(master) + config.moment_bytes(is_matrix))
            for own, master, is_matrix in zip(owned, masters, for_muon, strict=True)
        ]
        room = config.optimizer_offload_fraction * sum(sizes)
        offloaded: list[Tensor] = []
        resident: list[Tensor] = []
        for own, master, is_matrix, size in zip(owned, masters, for_muon, sizes, strict=True):
            on_host, room = room > 0, room - size
            moments = {
                name: torch.zeros_like(own.main, dtype=getattr(torch, dtype), device="cpu" if on_host else None)
                for name, dtype in zip(MOMENTS, config.moments(is_matrix), strict=False)
            }
            self.state[own.parameter] = State(own.span, master | moments, torch.zeros((), device=own.main.device))
            (offloaded if on_host else resident).extend([*master.values(), *(() if on_host else moments.values())])
        self._offloaded_masters, self.resident = Offloader(offloaded), Offloader(resident)
        self._offloaded_masters.park()
