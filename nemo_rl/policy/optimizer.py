"""Adam's state, wherever it is kept, and the schedule of its learning rate and weight decay."""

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

from nemo_rl.checkpointing.checkpoint import FIRST_MOMENT, MASTER, SECOND_MOMENT
from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.distributed.parking import Parking
from nemo_rl.policy.compat.adam import Ownership, step_wherever_the_moments_are
from nemo_rl.policy.spec import Update


@dataclass(frozen=True, eq=False)
class State:
    """For elements `span` of a flattened parameter: its two moments, and its master weights if it is not float32."""

    span: range
    tensors: dict[str, Tensor]
    step: Tensor


class Optimizer(ABC):
    module: Any  # the model as the pipeline's schedule is to call it

    def __init__(self, scheduled: Any, owned: list[Ownership], config: MegatronConfig, is_sharded: bool) -> None:
        adam, schedule = config.optimizer, config.scheduler
        self.is_sharded, self.updates = is_sharded, 0
        self.state: dict[nn.Parameter, State] = {}
        self._create_state(owned, adam.optimizer_offload_fraction)
        self._schedule = OptimizerParamScheduler(
            scheduled,
            init_lr=min(schedule.lr_warmup_init, adam.lr),
            max_lr=adam.lr,
            min_lr=min(adam.min_lr, adam.lr),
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
        with self.masters_on_device():
            grad_norm = self._apply()
        self.updates += math.isfinite(grad_norm)
        return Update(grad_norm, self._schedule.get_lr({}), self._schedule.get_wd())

    def restart(self, updates: int) -> None:
        """From the model's current weights, with empty moments, as if after so many updates."""
        self.updates = updates
        for state in self.state.values():
            state.step.fill_(updates)
            state.tensors[FIRST_MOMENT].zero_()
            state.tensors[SECOND_MOMENT].zero_()

    @contextmanager
    def masters_on_device(self) -> Iterator[None]:
        self._offloaded_masters.fetch()
        try:
            yield
        finally:
            self._offloaded_masters.park()

    def _create_state(self, owned: list[Ownership], offloaded_share: float) -> None:
        """Now and not at the first update, so that a checkpoint has somewhere to load into."""
        room = offloaded_share * sum(len(own.span) for own in owned)
        offloaded: list[Tensor] = []
        resident: list[Tensor] = []
        for own in owned:
            on_host, room = room > 0, room - len(own.span)
            first, second = (torch.zeros_like(own.main, device="cpu" if on_host else None) for _ in range(2))
            step = torch.zeros((), device=own.main.device)
            own.adam.state[own.main] = {"step": step, "exp_avg": first, "exp_avg_sq": second}
            vars(own.adam)["step"] = partial(step_wherever_the_moments_are, own.adam)
            master = {} if own.parameter.dtype == torch.float32 else {MASTER: own.main.detach()}
            self.state[own.parameter] = State(own.span, master | {FIRST_MOMENT: first, SECOND_MOMENT: second}, step)
            (offloaded if on_host else resident).extend([*master.values(), *(() if on_host else (first, second))])
        self._offloaded_masters, self.resident = Parking(offloaded), Parking(resident)
        self._offloaded_masters.park()
