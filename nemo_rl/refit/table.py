"""A refit's tensors as arrays, since 512 workers take two million slices of 60,000 tensors.

A tensor is cut into equal *pieces*, each of which lies within one trainer rank's part and one engine worker's shard.
A piece is what is copied and checksummed. Pieces are numbered through all tensors.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_rl.errors import RunError
from nemo_rl.models.lora import is_factor
from nemo_rl.models.quantised import ITEM_BYTES
from nemo_rl.models.table import Weight
from nemo_rl.refit.plan import Destination, Holders

Integers = NDArray[np.signedinteger[Any]]


class TensorKind(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    axis: int  # along which it is cut
    parts: int
    pieces: int

    def shape_of(self, slices: int) -> tuple[int, ...]:
        return (*self.shape[: self.axis], self.shape[self.axis] // slices, *self.shape[self.axis + 1 :])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class TensorTable:
    """What every trainer rank and engine worker is told of the tensors."""

    names: list[str]
    kinds: list[TensorKind]  # the distinct ones
    kind: Integers  # by tensor
    first_piece: Integers  # by tensor, and then the number of all pieces

    def tensors_of(self, pieces: Integers) -> Integers:
        return np.searchsorted(self.first_piece, pieces, side="right") - 1

    def names_of(self, pieces: Integers) -> list[str]:
        return [self.names[tensor] for tensor in np.unique(self.tensors_of(pieces))]


@dataclass(frozen=True)
class KeptShards:
    """For each of `tensors`, shard `index` of `count`."""

    tensors: Integers
    index: Integers
    count: Integers

    def __getitem__(self, rows: Integers) -> "KeptShards":
        return KeptShards(self.tensors[rows], self.index[rows], self.count[rows])

    def pieces(self, table: TensorTable) -> tuple[Integers, Integers]:
        """The shards' pieces in order, and the row that each belongs to."""
        firsts = table.first_piece[self.tensors]
        lengths = (table.first_piece[self.tensors + 1] - firsts) // self.count
        rows = np.repeat(np.arange(len(lengths)), lengths)
        return (firsts + self.index * lengths - lengths.cumsum() + lengths)[rows] + np.arange(len(rows)), rows


class Inventory:
    """Which ranks hold each piece, and which shards each engine worker keeps."""

    def __init__(
        self, weights: Sequence[Weight], holders: Holders, destinations: Sequence[Destination], ranks: int, dtype: str
    ) -> None:
        self.weights, self.holders, self.destinations, self.ranks = weights, holders, destinations, ranks
        self.kept = _kept_shards(weights, destinations)  # by layout
        parts = np.array([len(holders[weight.name]) for weight in weights], np.int64)
        pieces, lengths = parts.copy(), np.array([weight.shape[weight.split or 0] for weight in weights], np.int64)
        for shards in self.kept.values():
            for row in np.flatnonzero(lengths[shards.tensors] % shards.count):
                weight = weights[shards.tensors[row]]
                raise RunError(f"An engine has {shards.count[row]} shards of {weight.name}, which is {weight.shape}.")
            pieces[shards.tensors] = np.lcm(pieces[shards.tensors], shards.count)
        cuts = zip(weights, parts.tolist(), pieces.tolist(), strict=True)
        kinds, kind = numbered((w.shape, dtype_of(w, dtype), w.split or 0, held, cut) for w, held, cut in cuts)
        names, firsts = [weight.name for weight in weights], np.append(0, pieces.cumsum())
        self.table = TensorTable(names, [TensorKind(*own) for own in kinds], kind, firsts)
        self.tensor_bytes = np.array([own.nbytes for own in self.table.kinds], np.int64)[kind]

        # The ranks that have the same part are a group, and few groups are distinct.
        groups, group = numbered(tuple(replicas) for name in names for replicas in holders[name])
        self.group = np.repeat(group, np.repeat(pieces // parts, parts))  # by piece
        self.is_member = np.zeros((ranks, len(groups)), bool)
        self.group_size = np.array(list(map(len, groups)), np.int64)
        self.members = np.zeros((len(groups), self.group_size.max(initial=0)), np.int32)
        for number, members in enumerate(groups):
            self.is_member[members, number], self.members[number, : len(members)] = True, members

    def held_pieces(self) -> list[Integers]:
        """For each rank, in rising order."""
        by_group = np.split(np.argsort(self.group, kind="stable"), np.bincount(self.group).cumsum())
        none = by_group.pop()
        return [np.sort(np.concatenate([none, *(by_group[n] for n in np.flatnonzero(own))])) for own in self.is_member]


def dtype_of(weight: Weight, usual: str) -> str:
    return weight.dtype or ("float32" if weight.float32 else usual)


def numbered[T: Hashable](values: Iterable[T]) -> tuple[list[T], Integers]:
    """The distinct values as they first appear, and each value's number among them."""
    numbers: dict[T, int] = {}
    of_each = np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int32)
    return list(numbers), of_each


def _kept_shards(weights: Sequence[Weight], destinations: Sequence[Destination]) -> dict[Hashable, KeptShards]:
    """Every pipeline stage of an engine gets the whole adapter, so that none is without one."""
    layers, layer = numbered(None if is_factor(weight.name) else weight.layer for weight in weights)
    experts, expert = numbered(weight.expert for weight in weights)
    modules, module = numbered(w.module if w.split is not None and len(w.shape) == 2 else "" for w in weights)
    kept = {}
    for layout, worker in {worker.layout: worker for worker in destinations}.items():
        has_layer = np.array([own not in worker.absent_layers for own in layers], bool)
        has_expert = np.array([own is None or worker.experts is None or own in worker.experts for own in experts], bool)
        tensors = np.flatnonzero(has_layer.take(layer) & has_expert.take(expert)).astype(np.int32)
        shards = [(shard.index, shard.count) if (shard := worker.shards.get(own)) else (0, 1) for own in modules]
        index, count = np.array(shards, np.int16).reshape(-1, 2).T
        kept[layout] = KeptShards(tensors, index[module[tensors]], count[module[tensors]])
    return kept
