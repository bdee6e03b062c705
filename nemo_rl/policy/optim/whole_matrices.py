"""Applying a function to whole matrices whose elements are spread over a pipeline stage's ranks.

A rank holds runs: flat slices of its tensor-parallel part of a matrix. Each matrix goes to one of its holders, in a
batch with others of its shape, and the result returns to all of them. So no work is done twice, and replicas agree.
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
from nemo_rl.policy.shards import Shard


@dataclass(frozen=True, order=True)
class _Form:
    shape: tuple[int, ...]
    column_parts: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class ElementRange:
    """Elements `span` of a matrix, with its parts flattened one after another."""

    name: str
    form: _Form
    span: range

    @classmethod
    def of(cls, shard: Shard, span: range) -> "ElementRange":
        form = _Form(shard.weight.shape, shard.part.count if shard.weight.split == COLUMNS else 1)
        first = shard.part.index * shard.size
        return cls(shard.weight.name, form, range(first + span.start, first + span.stop))


@dataclass(frozen=True)
class _Matrix:
    form: _Form
    holders: dict[ElementRange, list[int]]


@dataclass(frozen=True)
class _Round:
    """This rank's batch, and by peer, what travels. A slice is of the flattened batch."""

    batch: Sequence[_Matrix]
    sent: dict[int, list[ElementRange]] = field(default_factory=lambda: defaultdict(list))
    gathered: dict[int, list[slice]] = field(default_factory=lambda: defaultdict(list))
    returned: dict[int, list[slice]] = field(default_factory=lambda: defaultdict(list))
    received: dict[int, list[ElementRange]] = field(default_factory=lambda: defaultdict(list))


class WholeMatrices:
    def __init__(self, runs: Sequence[ElementRange], stage: Axis, device: torch.device) -> None:
        """Every rank of the stage makes one, and calls `transform`, even if it has no runs."""
        self._stage, self._device = stage, device
        held: list[Sequence[ElementRange]] = [()] * stage.size
        dist.all_gather_object(held, runs, stage.group)
        self._rounds = [_round(batches, stage.rank) for batches in zip_longest(*_batches(held), fillvalue=())]

    def transform(self, values: dict[ElementRange, Tensor], function: Callable[[Tensor], Tensor]) -> None:
        """In place, on float32 values. The function takes and gives [matrices, rows, columns]."""
        peers = range(self._stage.size)
        for own in self._rounds:
            flat = torch.empty(sum(matrix.form.size for matrix in own.batch), device=self._device)
            sent, received = (
                [[values[run] for run in way[peer]] for peer in peers] for way in (own.sent, own.received)
            )
            self._exchange(sent, [[flat[place] for place in own.gathered[peer]] for peer in peers])
            if own.batch:
                form = own.batch[0].form
                parts = flat.view(len(own.batch), form.column_parts, form.shape[0], -1).transpose(1, 2)
                parts.copy_(function(parts.flatten(2)).unflatten(2, parts.shape[2:]))
            self._exchange([[flat[place] for place in own.returned[peer]] for peer in peers], received)

    def _exchange(self, sources: list[list[Tensor]], targets: list[list[Tensor]]) -> None:
        arriving, places = list(chain(*sources)), list(chain(*targets))
        if self._stage.size > 1:
            leaving = torch.cat([torch.empty(0, device=self._device), *arriving])
            sent, received = ([sum(map(torch.numel, own)) for own in side] for side in (sources, targets))
            buffer = leaving.new_empty(sum(received))
            dist.all_to_all_single(buffer, leaving, received, sent, self._stage.group)
            arriving = list(buffer.split([place.numel() for place in places]))
        if places:
            torch._foreach_copy_(places, arriving)


def _batches(held: list[Sequence[ElementRange]]) -> list[list[Sequence[_Matrix]]]:
    """Each rank's work. The largest matrix is given out first, to its least busy holder."""
    matrices: dict[str, _Matrix] = {}
    for rank, runs in enumerate(held):
        for run in runs:
            matrices.setdefault(run.name, _Matrix(run.form, {})).holders.setdefault(run, []).append(rank)
    loads, queues = [0] * len(held), [defaultdict[_Form, list[_Matrix]](list) for _ in held]
    for matrix in sorted(matrices.values(), key=lambda matrix: -matrix.form.size):
        assert sum(len(run.span) for run in matrix.holders) == matrix.form.size, "the ranks' runs do not tile"
        worker = min(chain(*matrix.holders.values()), key=loads.__getitem__)
        loads[worker] += matrix.form.size
        queues[worker][matrix.form].append(matrix)
    return [
        [batch for form, own in queue.items() for batch in batched(own, max(1, ORTHOGONALISED_AT_ONCE // form.size))]
        for queue in queues
    ]


def _round(batches: Sequence[Sequence[_Matrix]], rank: int) -> _Round:
    own = _Round(batches[rank])
    for worker, batch in enumerate(batches):
        for index, matrix in enumerate(batch):
            for run, holders in matrix.holders.items():
                source = worker if worker in holders else holders[worker % len(holders)]
                if rank == source:
                    own.sent[worker].append(run)
                if rank in holders:
                    own.received[worker].append(run)
                if rank == worker:
                    place = slice(*(index * matrix.form.size + end for end in (run.span.start, run.span.stop)))
                    own.gathered[source].append(place)
                    for holder in holders:
                        own.returned[holder].append(place)
    return own
