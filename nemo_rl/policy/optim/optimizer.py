"""The optimizer's base class: its state, on the device or offloaded, and its learning-rate schedule."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor, nn

from nemo_rl.checkpointing.checkpoint import MASTER, MOMENTS
from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.config.schema.optimizer import OptimizerConfig
from nemo_rl.distributed.offloading import Offloader, host_buffer
from nemo_rl.planning.memory import STREAMED_AT_ONCE
from nemo_rl.policy.compat.optimizer import ParameterSlice
from nemo_rl.policy.optim.adamw import adamw_step
from nemo_rl.policy.optim.rules import UpdateRules, holds_matrices
from nemo_rl.policy.optim.streaming import chunks_of, streamed
from nemo_rl.policy.shards import Shard, shards_of
from nemo_rl.policy.spec import Update


@dataclass(frozen=True, eq=False)
class OptimizerState:
    """The moments of elements `span` of a flattened parameter, and their master weights if it is not float32."""

    span: range
    tensors: dict[str, Tensor]

    @property
    def moments(self) -> list[Tensor]:
        return [self.tensors[name] for name in MOMENTS if name in self.tensors]


class Optimizer(ABC):
    def __init__(
        self,
        groups: list[dict[str, Any]],
        slices: list[ParameterSlice],
        config: MegatronConfig,
        is_sharded: bool,
        passes_read_masters: bool = False,
    ) -> None:
        settings, schedule = config.optimizer, config.scheduler
        self.is_sharded, self.updates = is_sharded, 0
        self._groups, self._slices = groups, slices
        self.state: dict[nn.Parameter, OptimizerState] = {}
        self._on_host: dict[ParameterSlice, list[Tensor]] = {}  # the moments that are offloaded
        self._create_state(settings, passes_read_masters)
        moments = {part: self.state[part.parameter].moments for part in slices}
        self._rules = None if settings.is_plain_adamw else UpdateRules(moments, self._on_host, settings)
        self._schedule = OptimizerParamScheduler(
            SimpleNamespace(param_groups=groups),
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

    @property
    @abstractmethod
    def weights(self) -> list[Tensor]:
        """The trained weights that the passes read."""

    @property
    def whole_copies(self) -> list[Tensor]:
        """Further copies of them, for refits and saves."""
        return []

    def loading(self, shards: Sequence[Shard]) -> Iterator[Shard]:
        """The shards that this rank must load. The caller fills each before it asks for the next, and then restarts."""
        return iter(shards)

    def prepare_backward(self, is_last: bool) -> None:  # noqa: B027
        """Gradients accumulate from here until `step`. `is_last` promises that no other backward pass comes first."""

    def finish_pass(self) -> None:  # noqa: B027
        """Follows every pass."""

    def wait_for_weights(self) -> None:  # noqa: B027
        """After `step`, weights may still be arriving. A pass waits for each layer's, and all else must call this."""

    @abstractmethod
    def reduce_gradients(self) -> None:
        """Sums the gradients over each parameter's replicas."""

    @abstractmethod
    def _apply(self) -> float:
        """Clips, updates and clears, and returns the gradient's norm. If that is not finite, it only clears."""

    def step(self, training_step: int) -> Update:
        """The schedule is a function of the step, counted from 1, however many updates that step has."""
        self._schedule.step(training_step - 1 - self._schedule.num_steps)
        with self.state_on_device():
            grad_norm = self._apply()
        self.updates += math.isfinite(grad_norm)
        return Update(grad_norm, self._schedule.get_lr({}), self._schedule.get_wd())

    def restart(self, updates: int) -> None:
        """Starts from the model's current weights with zero moments, as if after `updates` updates."""
        self.updates = updates
        for state in self.state.values():
            for moment in state.moments:
                moment.zero_()

    @contextmanager
    def state_on_device(self) -> Iterator[None]:
        """Wraps every use of `state`, which may still be in transit. Offloaded moments stay on the host."""
        self.resident.reload()
        self._offloaded_masters.reload()
        try:
            yield
        finally:
            self._offloaded_masters.offload()

    def _update_weights(self) -> None:
        """Applies the config's update rule to the reduced and clipped gradients."""
        if self._rules:
            self._rules.apply(self.updates + 1)
            return
        for group in self._groups:
            parts = (part for part in self._slices if part.group is group and part not in self._on_host)
            adamw_step(((p.main, p.gradient, *self.state[p.parameter].moments) for p in parts), group, self.updates)
        for part, span, moments in streamed(chunks_of(self._on_host, STREAMED_AT_ONCE)):
            adamw_step([(part.main.view(-1)[span], part.gradient.view(-1)[span], *moments)], part.group, self.updates)

    def _create_state(self, config: OptimizerConfig, passes_read_masters: bool) -> None:
        """The state exists before the first update, so that a checkpoint has somewhere to load into."""
        masters = [{} if p.parameter.dtype == torch.float32 else {MASTER: p.main.detach()} for p in self._slices]
        for_muon = [config.optimizer == "muon" and holds_matrices(part) for part in self._slices]
        sizes = [
            len(part.span) * (4 * len(master) * (not passes_read_masters) + config.moment_bytes(is_matrix))
            for part, master, is_matrix in zip(self._slices, masters, for_muon, strict=True)
        ]
        to_offload = config.optimizer_offload_fraction * sum(sizes)
        offloaded: list[Tensor] = []
        resident: list[Tensor] = []
        for part, master, is_matrix, size in zip(self._slices, masters, for_muon, sizes, strict=True):
            on_host, to_offload = to_offload > 0, to_offload - size
            moments = {
                name: _zeros(part.main, getattr(torch, dtype), on_host)
                for name, dtype in zip(MOMENTS, config.moments(is_matrix), strict=False)
            }
            self.state[part.parameter] = OptimizerState(part.span, master | moments)
            (offloaded if on_host else resident).extend(() if passes_read_masters else master.values())
            if on_host:
                self._on_host[part] = list(moments.values())
            else:
                resident.extend(moments.values())
        self._offloaded_masters, self.resident = Offloader(offloaded), Offloader(resident)
        self._offloaded_masters.offload()


def _zeros(like: Tensor, dtype: torch.dtype, on_host: bool) -> Tensor:
    if on_host:  # pinned, so that copies do not block
        return host_buffer(like.numel() * dtype.itemsize, like.is_cuda).view(dtype).view(like.shape)
    return torch.zeros_like(like, dtype=dtype)


def holds_vectors(parameter: nn.Parameter) -> bool:
    """Asks the weight table, because experts' biases are stacked into a parameter of two dimensions."""
    return all(len(shard.weight.shape) == 1 for shard in shards_of(parameter))
