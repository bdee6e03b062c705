"""The refit plan: which tensor goes where. Trainer ranks hold *parts* of a tensor, and engine workers keep *shards*.

Each engine worker has a *sender*: the trainer rank on its device, or any rank if they are not colocated. In each round
a sender assembles one bucket from the ranks that hold the parts, and its workers read from that bucket.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from nemo_rl.errors import RunError
from nemo_rl.models.lora import is_factor
from nemo_rl.models.quantised import ITEM_BYTES
from nemo_rl.models.table import Weight
from nemo_rl.refit.order import load_orders

ALIGNMENT = 256

Holders = dict[str, list[list[int]]]  # for each part of a tensor, the ranks that have it


@dataclass(frozen=True)
class ShardIndex:
    index: int
    count: int


WHOLE = ShardIndex(0, 1)


@dataclass(frozen=True)
class BucketEntry:
    """Where a bucket has a tensor's shard along `axis`. The shard may be the whole tensor.

    A shard is gathered, and checksummed, in equal pieces, each of which lies within one trainer rank's part.
    """

    name: str
    shape: tuple[int, ...]  # the shard's shape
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
    """An engine worker, and the weights that it keeps."""

    name: str
    device: str
    experts: frozenset[int] | None = None  # None: all of them
    shards: Mapping[str, ShardIndex] = field(default_factory=dict)  # by `Weight.module`; other modules are whole
    absent_layers: frozenset[int] = frozenset()  # the layers of its engine's other pipeline stages
    needs_powers_of_two: bool = False  # as FP8 scales; its kernels would round a block with any other again

    @property
    def layout(self) -> Hashable:
        """A key that is equal for workers that keep the same weights."""
        return self.experts, frozenset(self.shards.items()), self.absent_layers

    def shard_of(self, weight: Weight) -> ShardIndex | None:
        """The shard that this worker needs, if any. Every stage gets the whole adapter, so that none is without one."""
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
    buckets_by_rank: list[list[Bucket]]  # for each trainer rank, one bucket for each round
    deliveries: dict[str, Delivery]  # by destination

    @property
    def rounds(self) -> int:
        return len(self.buckets_by_rank[0])


def dtype_of(weight: Weight, usual: str) -> str:
    return weight.dtype or ("float32" if weight.float32 else usual)


def shards_by_layout(weights: Sequence[Weight], workers: list[Destination]) -> dict[Hashable, dict[str, ShardIndex]]:
    distinct = {worker.layout: worker for worker in workers}
    return {key: {w.name: shard for w in weights if (shard := d.shard_of(w))} for key, d in distinct.items()}


def find_holders(shard_indices: Sequence[dict[str, ShardIndex]]) -> Holders:
    holders: Holders = {}
    for rank, parts in enumerate(shard_indices):
        for name, part in parts.items():
            holders.setdefault(name, [[] for _ in range(part.count)])[part.index].append(rank)
    return holders


def make_refit_plan(
    weights: Sequence[Weight],
    holders: Holders,
    destinations: list[Destination],
    senders: Sequence[int],
    ranks: int,
    dtype: str,
    bucket_bytes: int,
) -> RefitPlan:
    """Packs each sender's buckets. `senders` has the trainer rank that serves each destination."""
    layouts, wanted = [d.layout for d in destinations], shards_by_layout(weights, destinations)
    pieces = {name: len(parts) for name, parts in holders.items()}
    for name, shard in (item for shards in wanted.values() for item in shards.items()):
        pieces[name] = math.lcm(pieces[name], shard.count)
    served: dict[int, dict[Hashable, None]] = {}  # the layouts that each sender serves, as an ordered set
    for layout, sender in zip(layouts, senders, strict=True):
        served.setdefault(sender, {})[layout] = None

    orders = load_orders(weights, holders)
    packed: dict[Hashable, list[Bucket]] = {}  # senders with the same layouts and order share their buckets
    by_rank: list[list[Bucket]] = [[] for _ in range(ranks)]
    for index, sender in enumerate(served):
        key = frozenset(served[sender]), index % len(orders)
        if key not in packed:
            needs = [wanted[layout] for layout in served[sender]]
            shards = ((w, need[w.name]) for w in orders[key[1]] for need in needs if w.name in need)
            packed[key] = _fill_buckets(dict.fromkeys(shards), pieces, dtype, bucket_bytes)
        by_rank[sender] = packed[key]
    rounds = max(map(len, by_rank))
    for buckets in by_rank:
        buckets += [[]] * (rounds - len(buckets))

    deliveries = {}
    for destination, layout, sender in zip(destinations, layouts, senders, strict=True):
        buckets, need = by_rank[sender], wanted[layout]
        if len(served[sender]) > 1:
            buckets = [[entry for entry in bucket if need.get(entry.name) == entry.shard] for bucket in buckets]
        deliveries[destination.name] = Delivery(sender, buckets)
    return RefitPlan(holders, by_rank, deliveries)


def _fill_buckets(
    shards: Iterable[tuple[Weight, ShardIndex]], pieces: dict[str, int], dtype: str, bucket_bytes: int
) -> list[Bucket]:
    """A shard larger than `bucket_bytes` has a bucket to itself."""
    buckets: list[Bucket] = []
    for weight, shard in shards:
        entry_dtype = dtype_of(weight, dtype)
        axis, count = weight.split or 0, pieces[weight.name] // shard.count
        if weight.shape[axis] % shard.count:
            raise RunError(f"An engine has {shard.count} shards of {weight.name}, which is {weight.shape}.")
        shape = (*weight.shape[:axis], weight.shape[axis] // shard.count, *weight.shape[axis + 1 :])
        offset = -(-buckets[-1][-1].end // ALIGNMENT) * ALIGNMENT if buckets else 0
        if not buckets or offset + math.prod(shape) * ITEM_BYTES[entry_dtype] > bucket_bytes:
            buckets.append([])
            offset = 0
        buckets[-1].append(BucketEntry(weight.name, shape, entry_dtype, offset, axis, shard, count))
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
