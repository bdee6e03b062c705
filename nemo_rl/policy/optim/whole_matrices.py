"""Applies a function to whole matrices whose elements are sharded over a pipeline stage's ranks, as Muon needs.

A rank holds flat ranges of its tensor-parallel shard of a matrix. Each matrix is gathered on one of its holders, in
a batch with others of its shape, and the result returns to all of them. So no work is done twice, and replicas agree.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import batched, chain, zip_longest

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.models.table import COLUMNS
from nemo_rl.planning.memory import ORTHOGONALISED_AT_ONCE
from nemo_rl.policy.layers.mesh import Axis
from nemo_rl.policy.shards import ShardLayout


@dataclass(frozen=True, order=True)
class _Form:
    shape: tuple[int, ...]
    column_parts: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class ElementRange:
    """Elements `span` of a matrix, with its tensor-parallel shards flattened one after another."""

    name: str
    form: _Form
    span: range

    @classmethod
    def of(cls, shard: ShardLayout, span: range) -> "ElementRange":
        form = _Form(shard.weight.shape, shard.part.count if shard.weight.split == COLUMNS else 1)
        first = shard.part.index * shard.size
        return cls(shard.weight.name, form, range(first + span.start, first + span.stop))


@dataclass(frozen=True)
class _Matrix:
    form: _Form
    holders: dict[ElementRange, list[int]]


@dataclass(frozen=True)
class _Exchange:
    """One round: this rank's batch of matrices, and by peer, what travels. Slices index the flattened batch."""

    batch: Sequence[_Matrix]
    sent: dict[int, list[ElementRange]] = field(default_factory=lambda: defaultdict(list))
    gathered: dict[int, list[slice]] = field(default_factory=lambda: defaultdict(list))
    returned: dict[int, list[slice]] = field(default_factory=lambda: defaultdict(list))
    received: dict[int, list[ElementRange]] = field(default_factory=lambda: defaultdict(list))


class WholeMatrices:
    def __init__(self, ranges: Sequence[ElementRange], stage: Axis, device: torch.device) -> None:
        """Every rank of the stage makes one, and calls `transform`, even if it holds no ranges."""
        self._stage, self._device = stage, device
        held: list[Sequence[ElementRange]] = [()] * stage.size
        dist.all_gather_object(held, ranges, stage.group)
        self._exchanges = [
            _plan_exchange(batches, stage.rank) for batches in zip_longest(*_batches(held), fillvalue=())
        ]

    def transform(self, values: dict[ElementRange, Tensor], function: Callable[[Tensor], Tensor]) -> None:
        """Works in place on float32 values. `function` takes and returns [matrices, rows, columns]."""
        peers = range(self._stage.size)
        for plan in self._exchanges:
            flat = torch.empty(sum(matrix.form.size for matrix in plan.batch), device=self._device)
            sent = [[values[piece] for piece in plan.sent[peer]] for peer in peers]
            received = [[values[piece] for piece in plan.received[peer]] for peer in peers]
            self._all_to_all(sent, [[flat[at] for at in plan.gathered[peer]] for peer in peers])
            if plan.batch:
                form = plan.batch[0].form
                parts = flat.view(len(plan.batch), form.column_parts, form.shape[0], -1).transpose(1, 2)
                parts.copy_(function(parts.flatten(2)).unflatten(2, parts.shape[2:]))
            self._all_to_all([[flat[at] for at in plan.returned[peer]] for peer in peers], received)

    def _all_to_all(self, sources: list[list[Tensor]], targets: list[list[Tensor]]) -> None:
        arriving, outputs = list(chain(*sources)), list(chain(*targets))
        if self._stage.size > 1:
            leaving = torch.cat([torch.empty(0, device=self._device), *arriving])
            sent, received = ([sum(map(torch.numel, tensors)) for tensors in side] for side in (sources, targets))
            buffer = leaving.new_empty(sum(received))
            dist.all_to_all_single(buffer, leaving, received, sent, self._stage.group)
            arriving = list(buffer.split([output.numel() for output in outputs]))
        if outputs:
            torch._foreach_copy_(outputs, arriving)


def _batches(held: list[Sequence[ElementRange]]) -> list[list[Sequence[_Matrix]]]:
    """Divides the matrices among the ranks. The largest goes first, to its least busy holder."""
    matrices: dict[str, _Matrix] = {}
    for rank, ranges in enumerate(held):
        for piece in ranges:
            matrices.setdefault(piece.name, _Matrix(piece.form, {})).holders.setdefault(piece, []).append(rank)
    loads, queues = [0] * len(held), [defaultdict[_Form, list[_Matrix]](list) for _ in held]
    for matrix in sorted(matrices.values(), key=lambda matrix: -matrix.form.size):
        assert sum(len(piece.span) for piece in matrix.holders) == matrix.form.size, "the ranks' ranges do not tile"
        worker = min(chain(*matrix.holders.values()), key=loads.__getitem__)
        loads[worker] += matrix.form.size
        queues[worker][matrix.form].append(matrix)
    return [
        [batch for form, same in queue.items() for batch in batched(same, max(1, ORTHOGONALISED_AT_ONCE // form.size))]
        for queue in queues
    ]


def _plan_exchange(batches: Sequence[Sequence[_Matrix]], rank: int) -> _Exchange:
    plan = _Exchange(batches[rank])
    for worker, batch in enumerate(batches):
        for index, matrix in enumerate(batch):
            for piece, holders in matrix.holders.items():
                source = worker if worker in holders else holders[worker % len(holders)]
                if rank == source:
                    plan.sent[worker].append(piece)
                if rank in holders:
                    plan.received[worker].append(piece)
                if rank == worker:
                    at = slice(*(index * matrix.form.size + end for end in (piece.span.start, piece.span.stop)))
                    plan.gathered[source].append(at)
                    for holder in holders:
                        plan.returned[holder].append(at)
    return plan
