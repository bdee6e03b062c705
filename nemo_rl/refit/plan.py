"""Who has what in a refit. Trainer ranks hold *parts* of a tensor, and engine workers keep *shards*.

Each engine worker has a *sender*: the trainer rank on its device, or any rank if they are not colocated.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from nemo_rl.errors import RunError

Holders = dict[str, list[list[int]]]  # for each part of a tensor, the ranks that have it


@dataclass(frozen=True)
class ShardIndex:
    """One of `count` equal slices along a weight's `split`, or along its rows if it has none."""

    index: int
    count: int


WHOLE = ShardIndex(0, 1)


@dataclass(frozen=True)
class Destination:
    """An engine worker, and the weights that it keeps."""

    name: str
    device: str
    experts: frozenset[int] | None = None  # None: all of them
    shards: Mapping[str, ShardIndex] = field(default_factory=dict)  # by `Weight.module`; other modules are whole
    absent_layers: frozenset[int] = frozenset()  # the layers of its engine's other pipeline stages
    needs_powers_of_two: bool = False  # as FP8 scales; its kernels would round a block with any other again

    @cached_property
    def layout(self) -> Hashable:
        """A key that is equal for workers that keep the same weights."""
        shards = frozenset((module, shard.index, shard.count) for module, shard in self.shards.items())
        return self.experts, shards, self.absent_layers


def find_holders(shard_indices: Sequence[dict[str, ShardIndex]]) -> Holders:
    holders: Holders = {}
    for rank, parts in enumerate(shard_indices):
        for name, part in parts.items():
            if name not in holders:
                holders[name] = [[] for _ in range(part.count)]
            holders[name][part.index].append(rank)
    return holders


def choose_senders(destinations: Sequence[Destination], rank_devices: Sequence[str], colocated: bool) -> list[int]:
    if not colocated:
        stride = max(1, len(rank_devices) // len(destinations))
        return [index * stride % len(rank_devices) for index in range(len(destinations))]
    senders = []
    for index, destination in enumerate(destinations):
        ranks = [rank for rank, device in enumerate(rank_devices) if device == destination.device]
        if not ranks:
            raise RunError(f"{destination.name} should be colocated, but no policy rank is on {destination.device}.")
        senders.append(ranks[index % len(ranks)])
    return senders
