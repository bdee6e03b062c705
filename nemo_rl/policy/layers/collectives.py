"""Collectives that run beside computation, in the backward pass too.

Autograd runs a pass's operations in reverse. The gradient's collective therefore starts where the forward pass waited,
and is awaited where that started, so the same operations hide both.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function


@dataclass
class Collective:
    """A collective that has been launched. Over NCCL it is the current stream that waits, and not the host."""

    work: Any
    source: Tensor
    result: Tensor

    def wait(self) -> Tensor:
        self.work.wait()
        result = self.result
        del self.work, self.source, self.result
        return result


Launch = Callable[[Tensor], Collective]


def all_gather(x: Tensor, group: dist.ProcessGroup, name: str) -> Collective:
    """`name` labels the launch in a profiler's trace."""
    x, out = x.contiguous(), x.new_empty(len(x) * group.size(), *x.shape[1:])
    with record_function(name):
        return Collective(dist.all_gather_into_tensor(out, x, group, async_op=True), x, out)


def reduce_scatter(x: Tensor, group: dist.ProcessGroup, name: str) -> Collective:
    x, out = x.contiguous(), x.new_empty(len(x) // group.size(), *x.shape[1:])
    with record_function(name):
        return Collective(dist.reduce_scatter_tensor(out, x, group=group, async_op=True), x, out)


def all_to_all(
    x: Tensor, group: dist.ProcessGroup, name: str, send: list[int] | None = None, receive: list[int] | None = None
) -> Collective:
    x, out = x.contiguous(), x.new_empty(sum(receive) if receive else len(x), *x.shape[1:])
    with record_function(name):
        return Collective(dist.all_to_all_single(out, x, receive, send, group, async_op=True), x, out)


@dataclass(frozen=True)
class Pending:
    """A tensor that is on its way. `wait` gives it, once."""

    wait: Callable[[], Tensor]

    @classmethod
    def ready(cls, x: Tensor) -> "Pending":
        return cls([x].pop)

    @classmethod
    def start(cls, x: Tensor, forward: Launch, backward: Launch) -> "Pending":
        launches = _Launches(forward, backward)
        link = _Start.apply(x, launches)
        return cls(lambda: _Wait.apply(link, launches))

    def then(self, function: Callable[[Tensor], Tensor]) -> "Pending":
        return Pending(lambda: function(self.wait()))


@dataclass
class _Launches:
    forward: Launch
    backward: Launch
    running: Collective = field(init=False)


class _Start(torch.autograd.Function):
    """Returns an empty tensor, which only links the two nodes in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, launches: _Launches) -> Tensor:
        ctx.launches, launches.running = launches, launches.forward(x)
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor, None]:
        return ctx.launches.running.wait(), None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, launches: _Launches) -> Tensor:
        ctx.launches = launches
        return launches.running.wait()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.launches.running = ctx.launches.backward(gradient)
        return gradient.new_empty(0), None
