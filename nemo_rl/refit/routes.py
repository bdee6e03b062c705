"""Which tensor goes where.

Each engine worker has an *outlet*: the trainer rank on its device, or any if they are not colocated. In each round an
outlet assembles one bucket of whole tensors from the ranks that hold their parts, and its workers read from it.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nemo_rl.errors import RunError
from nemo_rl.models.table import Weight

ITEM_BYTES = {"float32": 4, "bfloat16": 2}
_ALIGNMENT = 256

Holders = dict[str, list[list[int]]]  # for each part of a tensor, the ranks that have it


@dataclass(frozen=True)
class Part:
    index: int
    count: int


@dataclass(frozen=True)
class Slot:
    """A whole tensor's place in a bucket. It arrives, and is checksummed, in equal parts along `axis`."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    offset: int
    axis: int
    parts: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * ITEM_BYTES[self.dtype]


Bucket = list[Slot]


@dataclass(frozen=True)
class Destination:
    """An engine worker."""

    name: str
    device: str
    experts: frozenset[int] | None = None  # None: all of them

    def wants(self, weight: Weight) -> bool:
        return weight.expert is None or self.experts is None or weight.expert in self.experts


@dataclass(frozen=True)
class Delivery:
    outlet: int
    buckets: list[Bucket]  # one for each round


@dataclass(frozen=True)
class Routes:
    holders: Holders
    outlets: list[list[Bucket]]  # for each trainer rank, one for each round
    deliveries: dict[str, Delivery]  # by destination

    @property
    def rounds(self) -> int:
        return len(self.outlets[0])


def find_holders(holdings: Sequence[dict[str, Part]]) -> Holders:
    holders: Holders = {}
    for rank, parts in enumerate(holdings):
        for name, part in parts.items():
            holders.setdefault(name, [[] for _ in range(part.count)])[part.index].append(rank)
    return holders


def fill_buckets(weights: Iterable[Weight], holders: Holders, dtype: str, bucket_bytes: int) -> list[Bucket]:
    """A tensor larger than `bucket_bytes` has a bucket to itself."""
    buckets: list[Bucket] = []
    for weight in weights:
        own_dtype = "float32" if weight.float32 else dtype
        offset = -(-buckets[-1][-1].end // _ALIGNMENT) * _ALIGNMENT if buckets else 0
        if not buckets or offset + weight.size * ITEM_BYTES[own_dtype] > bucket_bytes:
            buckets.append([])
            offset = 0
        buckets[-1].append(
            Slot(weight.name, weight.shape, own_dtype, offset, weight.split or 0, len(holders[weight.name]))
        )
    return buckets


def plan_routes(
    weights: Sequence[Weight],
    holders: Holders,
    destinations: Sequence[Destination],
    outlets: Sequence[int],
    ranks: int,
    dtype: str,
    bucket_bytes: int,
) -> Routes:
    """`outlets` has the trainer rank that serves each destination."""
    ordered, by_name = _taking_turns(weights, holders), {weight.name: weight for weight in weights}
    plans: dict[frozenset[frozenset[int] | None], list[Bucket]] = {}  # outlets that want the same share one
    served: list[list[Destination]] = [[] for _ in range(ranks)]
    for destination, outlet in zip(destinations, outlets, strict=True):
        served[outlet].append(destination)
    wishes = [frozenset(destination.experts for destination in own) for own in served]
    for wish, own in zip(wishes, served, strict=True):
        if wish not in plans:
            wanted = (weight for weight in ordered if any(destination.wants(weight) for destination in own))
            plans[wish] = fill_buckets(wanted, holders, dtype, bucket_bytes)
    rounds = max(map(len, plans.values()))
    for buckets in plans.values():
        buckets += [[]] * (rounds - len(buckets))

    deliveries = {}
    for destination, outlet in zip(destinations, outlets, strict=True):
        buckets = plans[wishes[outlet]]
        if len(wishes[outlet]) > 1:
            buckets = [[slot for slot in bucket if destination.wants(by_name[slot.name])] for bucket in buckets]
        deliveries[destination.name] = Delivery(outlet, buckets)
    return Routes(holders, [plans[wish] for wish in wishes], deliveries)


def _taking_turns(weights: Sequence[Weight], holders: Holders) -> list[Weight]:
    """Interleaves the tensors of different pipeline stages, so that all stages send in every round."""
    seen: Counter[int] = Counter()
    turns = {}
    for weight in weights:
        first_holder = holders[weight.name][0][0]
        turns[weight.name] = (weight.expert is not None, seen[first_holder])
        seen[first_holder] += weight.size
    return sorted(weights, key=lambda weight: turns[weight.name])


def choose_outlets(destinations: Sequence[Destination], rank_devices: Sequence[str], colocated: bool) -> list[int]:
    if not colocated:
        stride = max(1, len(rank_devices) // len(destinations))
        return [index * stride % len(rank_devices) for index in range(len(destinations))]
    outlets = []
    for index, destination in enumerate(destinations):
        ranks = [rank for rank, device in enumerate(rank_devices) if device == destination.device]
        if not ranks:
            raise RunError(f"{destination.name} should be colocated, but no policy rank is on {destination.device}.")
        outlets.append(ranks[index % len(ranks)])
    return outlets
