"""Which tensor goes where.

Each engine worker has an *outlet*: the trainer rank on its device, or any if they are not colocated. In each round an
outlet assembles one bucket from the ranks that hold the tensors' parts, and its workers read from it.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from nemo_rl.errors import RunError
from nemo_rl.models.lora import is_factor
from nemo_rl.models.table import Weight
from nemo_rl.refit.order import load_orders

ITEM_BYTES = {"float32": 4, "bfloat16": 2}
ALIGNMENT = 256

Holders = dict[str, list[list[int]]]  # for each part of a tensor, the ranks that have it


@dataclass(frozen=True)
class ShardIndex:
    index: int
    count: int


WHOLE = ShardIndex(0, 1)


@dataclass(frozen=True)
class BucketEntry:
    """The place in a bucket of a tensor's shard along `axis`, which may be all of it.

    It arrives, and is checksummed, in equal pieces, each of which lies within one holder's part.
    """

    name: str
    shape: tuple[int, ...]  # of the shard
    dtype: str
    offset: int
    axis: int
    shard: ShardIndex
    pieces: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * ITEM_BYTES[self.dtype]


Bucket = list[BucketEntry]


@dataclass(frozen=True)
class Destination:
    """An engine worker."""

    name: str
    device: str
    experts: frozenset[int] | None = None  # None: all of them

    shards: Mapping[str, ShardIndex] = field(default_factory=dict)  # by `Weight.module`, where it keeps only that
    absent_layers: frozenset[int] = frozenset()  # those of its engine's other pipeline stages

    @property
    def wish(self) -> Hashable:
        """Equal for workers that want the same."""
        return self.experts, frozenset(self.shards.items()), self.absent_layers

    def wants(self, weight: Weight) -> ShardIndex | None:
        """Every stage gets all of an adapter, so that none is left without one."""
        if weight.layer in self.absent_layers and not is_factor(weight.name):
            return None
        if weight.expert is not None and self.experts is not None and weight.expert not in self.experts:
            return None
        is_divisible = self.shards and weight.split is not None and len(weight.shape) == 2
        return self.shards.get(weight.module, WHOLE) if is_divisible else WHOLE


@dataclass(frozen=True)
class Delivery:
    sender: int
    buckets: list[Bucket]  # one for each round


@dataclass(frozen=True)
class RefitPlan:
    holders: Holders
    senders: list[list[Bucket]]  # for each trainer rank, one for each round
    deliveries: dict[str, Delivery]  # by destination

    @property
    def rounds(self) -> int:
        return len(self.senders[0])


def find_holders(shard_indices: Sequence[dict[str, ShardIndex]]) -> Holders:
    holders: Holders = {}
    for rank, parts in enumerate(shard_indices):
        for name, part in parts.items():
            holders.setdefault(name, [[] for _ in range(part.count)])[part.index].append(rank)
    return holders


def make_refit_plan(
    weights: Sequence[Weight],
    holders: Holders,
    destinations: Sequence[Destination],
    senders: Sequence[int],
    ranks: int,
    dtype: str,
    bucket_bytes: int,
) -> RefitPlan:
    """`outlets` has the trainer rank that serves each destination."""
    wishes, distinct = [d.wish for d in destinations], {d.wish: d for d in destinations}
    wanted = {wish: {w.name: shard for w in weights if (shard := d.wants(w))} for wish, d in distinct.items()}
    pieces = {name: len(parts) for name, parts in holders.items()}
    for name, shard in (entry for own in wanted.values() for entry in own.items()):
        pieces[name] = math.lcm(pieces[name], shard.count)
    served: dict[int, dict[Hashable, None]] = {}  # each outlet's wishes, in order
    for wish, sender in zip(wishes, senders, strict=True):
        served.setdefault(sender, {})[wish] = None

    orders, plans = load_orders(weights, holders), dict[Hashable, list[Bucket]]()  # outlets that want the same share
    by_rank: list[list[Bucket]] = [[] for _ in range(ranks)]
    for index, (sender, own) in enumerate(served.items()):
        key = frozenset(own), index % len(orders)
        if key not in plans:
            shares = [wanted[wish] for wish in own]
            shards = ((w, share[w.name]) for w in orders[key[1]] for share in shares if w.name in share)
            plans[key] = _fill_buckets(dict.fromkeys(shards), pieces, dtype, bucket_bytes)
        by_rank[sender] = plans[key]
    rounds = max(map(len, by_rank))
    for buckets in by_rank:
        buckets += [[]] * (rounds - len(buckets))

    deliveries = {}
    for destination, wish, sender in zip(destinations, wishes, senders, strict=True):
        buckets, share = by_rank[sender], wanted[wish]
        if len(served[sender]) > 1:
            buckets = [[slot for slot in bucket if share.get(slot.name) == slot.shard] for bucket in buckets]
        deliveries[destination.name] = Delivery(sender, buckets)
    return RefitPlan(holders, by_rank, deliveries)


def _fill_buckets(
    shards: Iterable[tuple[Weight, ShardIndex]], pieces: dict[str, int], dtype: str, bucket_bytes: int
) -> list[Bucket]:
    """A shard larger than `bucket_bytes` has a bucket to itself."""
    buckets: list[Bucket] = []
    for weight, shard in shards:
        own_dtype, axis = "float32" if weight.float32 else dtype, weight.split or 0
        if weight.shape[axis] % shard.count:
            raise RunError(f"An engine has {shard.count} shards of {weight.name}, which is {weight.shape}.")
        shape = (*weight.shape[:axis], weight.shape[axis] // shard.count, *weight.shape[axis + 1 :])
        offset = -(-buckets[-1][-1].end // ALIGNMENT) * ALIGNMENT if buckets else 0
        if not buckets or offset + math.prod(shape) * ITEM_BYTES[own_dtype] > bucket_bytes:
            buckets.append([])
            offset = 0
        buckets[-1].append(
            BucketEntry(weight.name, shape, own_dtype, offset, axis, shard, pieces[weight.name] // shard.count)
        )
    return buckets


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
