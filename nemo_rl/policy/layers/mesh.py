"""The device mesh: each parallel axis with its process group, and collectives that carry gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from nemo_rl.policy.layers import collectives
from nemo_rl.policy.layers.collectives import Collective, Pending


@dataclass(frozen=True)
class Axis:
    group: Any = None
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> "Axis":
        return cls(group, group.rank(), group.size())

    def shard(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else x.unflatten(0, (self.size, -1))[self.rank]

    def all_gather(self, x: Tensor) -> Tensor:
        """Joins all ranks' tensors along dimension 0. The gradient is summed over ranks."""
        if self.size == 1:
            return x
        return tensor_parallel.gather_from_sequence_parallel_region(x.contiguous(), group=self.group)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Sums over ranks, and returns this rank's shard of dimension 0."""
        if self.size == 1:
            return x
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(x, group=self.group)

    def sum(self, values: Tensor) -> Tensor:
        """An all-reduce whose result every rank uses alike, so the backward pass needs no communication."""
        if self.size == 1:
            return values
        return tensor_parallel.reduce_from_tensor_model_parallel_region(values.clone(), group=self.group)

    def max(self, values: Tensor) -> Tensor:
        values = values.detach().clone()
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX, self.group)
        return values

    def all_to_all(self, x: Tensor, send: list[int] | None = None, receive: list[int] | None = None) -> Tensor:
        return tensor_parallel.all_to_all(self.group, x, receive, send)

    def start_all_gather(self, x: Tensor, name: str) -> Pending:
        """`name` labels the collective in a profiler's trace."""
        return self._start(x, name, collectives.all_gather, collectives.reduce_scatter)

    def start_reduce_scatter(self, x: Tensor, name: str) -> Pending:
        return self._start(x, name, collectives.reduce_scatter, collectives.all_gather)

    def start_all_to_all(
        self, x: Tensor, name: str, send: list[int] | None = None, receive: list[int] | None = None
    ) -> Pending:
        there = partial(collectives.all_to_all, send=send, receive=receive)
        return self._start(x, name, there, partial(collectives.all_to_all, send=receive, receive=send))

    def _start(
        self, x: Tensor, name: str, forward: Callable[..., Collective], backward: Callable[..., Collective]
    ) -> Pending:
        if self.size == 1:
            return Pending.ready(x)
        there = partial(forward, group=self.group, name=name)
        return Pending.start(x, there, partial(backward, group=self.group, name=f"{name}, backward"))


@dataclass(frozen=True)
class Mesh:
    tensor: Axis = Axis()
    context: Axis = Axis()
    expert: Axis = Axis()
    expert_tensor: Axis = Axis()
    moe: Axis = Axis()  # expert and expert-tensor together; the expert-tensor rank varies fastest

    @classmethod
    def from_megatron(cls) -> "Mesh":
        return cls(
            Axis.of(parallel_state.get_tensor_model_parallel_group()),
            Axis.of(parallel_state.get_context_parallel_group()),
            Axis.of(parallel_state.get_expert_model_parallel_group()),
            Axis.of(parallel_state.get_expert_tensor_parallel_group()),
            Axis.of(parallel_state.get_expert_tensor_and_model_parallel_group()),
        )
