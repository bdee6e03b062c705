"""The parallel axes that a layer sees, with collectives that carry gradients."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor


@dataclass(frozen=True)
class Axis:
    group: Any = None
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> "Axis":
        return cls(group, group.rank(), group.size())

    def own(self, rows: Tensor) -> Tensor:
        return rows if self.size == 1 else rows.unflatten(0, (self.size, -1))[self.rank]

    def gather(self, rows: Tensor) -> Tensor:
        """Every rank's rows. The gradient is summed over ranks."""
        if self.size == 1:
            return rows
        return tensor_parallel.gather_from_sequence_parallel_region(rows.contiguous(), group=self.group)

    def scatter_sum(self, rows: Tensor) -> Tensor:
        """This rank's rows of the sum over ranks."""
        if self.size == 1:
            return rows
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(rows, group=self.group)

    def sum(self, values: Tensor) -> Tensor:
        """For a result that every rank goes on to use alike, so that each already has its whole gradient."""
        if self.size == 1:
            return values
        return tensor_parallel.reduce_from_tensor_model_parallel_region(values.clone(), group=self.group)

    def max(self, values: Tensor) -> Tensor:
        values = values.detach().clone()
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX, self.group)
        return values

    def exchange(self, rows: Tensor, send: list[int] | None = None, receive: list[int] | None = None) -> Tensor:
        return tensor_parallel.all_to_all(self.group, rows, receive, send)


@dataclass(frozen=True)
class Mesh:
    tensor: Axis = Axis()
    context: Axis = Axis()
    expert: Axis = Axis()
    expert_tensor: Axis = Axis()
    mixture: Axis = Axis()  # both expert axes, the tensor one counting fastest

    @classmethod
    def from_megatron(cls) -> "Mesh":
        return cls(
            Axis.of(parallel_state.get_tensor_model_parallel_group()),
            Axis.of(parallel_state.get_context_parallel_group()),
            Axis.of(parallel_state.get_expert_model_parallel_group()),
            Axis.of(parallel_state.get_expert_tensor_parallel_group()),
            Axis.of(parallel_state.get_expert_tensor_and_model_parallel_group()),
        )
