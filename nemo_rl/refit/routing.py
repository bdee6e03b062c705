"""The plan of a refit: the rank that supplies each piece of each bucket, and the round in which it does.

In a round, a sender gathers at most one bucket, and no rank sends more than a buffer's bytes.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from nemo_rl.refit.buckets import BucketContents, Delivery, aligned, place
from nemo_rl.refit.order import LoadOrder
from nemo_rl.refit.table import Integers, Inventory

PIECE_ALIGNMENT = 16  # in a message between two ranks


@dataclass(frozen=True)
class Route:
    """A sender's buckets for its engine workers of one layout."""

    readers: list[str]
    delivery: Delivery  # in the sender's buffer
    sources: Integers  # the rank that supplies each piece, in the buckets' order


@dataclass(frozen=True)
class RankPlan:
    rounds: int
    routes: list[Route]
    outgoing: Integers  # [3, pieces]: the round, the sender that gathers it and the piece, in the senders' order
    held: Integers  # all of its pieces, which it checksums


@dataclass(frozen=True)
class RefitPlan:
    rounds: int
    by_rank: list[RankPlan]
    deliveries: dict[str, Delivery]  # by engine worker


@dataclass
class _Draft:
    """A route that is being planned."""

    sender: int
    readers: list[str]
    packing: BucketContents
    pieces: Integers
    bucket: Integers  # by piece
    sources: Integers  # by piece
    loads: Integers  # [buckets, ranks]: the bytes from each other rank
    rounds: list[int] = field(default_factory=list)


def make_refit_plan(inventory: Inventory, senders: Sequence[int], buffer_bytes: int, colocated: bool) -> RefitPlan:
    """`senders` has the trainer rank that serves each destination. A colocated worker reads its sender's buffer."""
    drafts = _drafts(inventory, senders, buffer_bytes // 2)
    queues = defaultdict[int, list[tuple[_Draft, int]]](list)  # each sender's buckets; its layouts take turns
    for draft in drafts:
        queues[draft.sender] += ((draft, bucket) for bucket in range(len(draft.packing.sizes)))
    for queue in queues.values():
        queue.sort(key=lambda own: own[1])
    rounds = _schedule(list(queues.values()), buffer_bytes)

    routes, deliveries = defaultdict[int, list[Route]](list), dict[str, Delivery]()
    for draft in drafts:
        queue = queues[draft.sender]
        starts, size = place([owner.packing.sizes[bucket] for owner, bucket in queue], buffer_bytes)
        starts = [start for start, (owner, _) in zip(starts, queue, strict=True) if owner is draft]
        sent = Delivery(draft.packing, draft.rounds, starts, size)
        routes[draft.sender].append(Route(draft.readers, sent, draft.sources))
        read = sent if colocated else Delivery(draft.packing, draft.rounds, *place(draft.packing.sizes, buffer_bytes))
        deliveries |= dict.fromkeys(draft.readers, read)
    by_rank = enumerate(zip(_outgoing(drafts, inventory.ranks), inventory.held_pieces(), strict=True))
    return RefitPlan(rounds, [RankPlan(rounds, routes[rank], *own) for rank, own in by_rank], deliveries)


def _drafts(inventory: Inventory, senders: Sequence[int], bucket_bytes: int) -> list[_Draft]:
    table, ranks, order = inventory.table, inventory.ranks, LoadOrder(inventory)
    piece_bytes = aligned(inventory.tensor_bytes // np.diff(table.first_piece), PIECE_ALIGNMENT)
    numbers = {layout: number for number, layout in enumerate(inventory.kept)}
    readers = defaultdict[tuple[int, Hashable], list[str]](list)
    # Workers that need the same ranks' pieces become neighbours, so they start at different stages.
    served = zip(inventory.destinations, senders, strict=True)
    for worker, sender in sorted(served, key=lambda own: (min(own[0].experts or [0]), numbers[own[0].layout])):
        readers[sender, worker.layout].append(worker.name)

    drafts, packings = [], dict[Hashable, tuple[BucketContents, Integers, Integers]]()
    orders = {layout: order.of(shards) for layout, shards in inventory.kept.items()}
    for position, ((sender, layout), names) in enumerate(readers.items()):
        turn, stage = divmod(position, order.stages)
        if (layout, stage) not in packings:
            shards, starts = orders[layout]
            rotated = shards[np.roll(np.arange(len(shards.tensors)), -starts[stage])]
            packing = BucketContents.of(rotated, inventory.tensor_bytes, bucket_bytes)
            pieces, rows = rotated.pieces(table)
            packings[layout, stage] = packing, pieces.astype(np.int32), rows.astype(np.int32)
        packing, pieces, rows = packings[layout, stage]
        tensors, group = packing.shards.tensors[rows], inventory.group[pieces]
        bucket = np.repeat(np.arange(len(packing.sizes)), np.diff(packing.firsts))[rows]
        replica = inventory.members[group, (turn + tensors) % inventory.group_size[group]]
        sources = np.where(inventory.is_member[sender][group], sender, replica).astype(np.int16)
        loads = np.bincount(bucket * ranks + sources, piece_bytes[tensors], len(packing.sizes) * ranks)
        loads = loads.astype(np.int64).reshape(-1, ranks)
        loads[:, sender] = 0
        drafts.append(_Draft(sender, names, packing, pieces, bucket.astype(np.int32), sources, loads))
    return sorted(drafts, key=lambda draft: draft.sender)


def _schedule(queues: list[list[tuple[_Draft, int]]], limit: int) -> int:
    """A sender sits a round out if one of its sources would exceed the limit. Returns the number of rounds."""
    left, round_ = [queue[::-1] for queue in queues], 0
    while left := sorted(filter(None, left), key=len, reverse=True):
        sent: Integers | None = None
        for queue in left:
            draft, bucket = queue[-1]
            total = draft.loads[bucket] if sent is None else sent + draft.loads[bucket]
            if sent is None or total.max() <= limit:
                sent = total
                draft.rounds.append(round_)
                queue.pop()
        round_ += 1
    return round_


def _outgoing(drafts: list[_Draft], ranks: int) -> list[Integers]:
    columns, sources = [], []
    for draft in drafts:
        remote = np.flatnonzero(draft.sources != draft.sender)
        own = np.empty((3, len(remote)), np.int32)
        own[0], own[1], own[2] = np.array(draft.rounds)[draft.bucket[remote]], draft.sender, draft.pieces[remote]
        columns.append(own)
        sources.append(draft.sources[remote])
    source = np.concatenate(sources)
    ordered = np.concatenate(columns, 1).take(np.argsort(source, kind="stable"), 1)
    return [own.copy() for own in np.split(ordered, np.bincount(source, minlength=ranks).cumsum()[:-1], 1)]
