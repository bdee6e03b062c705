"""A bucket is a run of bytes that holds whole shards. A buffer holds two: one is filled while the other is read."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from nemo_rl.models.quantised import ITEM_BYTES
from nemo_rl.refit.plan import ShardIndex
from nemo_rl.refit.table import Integers, KeptShards, TensorTable

ALIGNMENT = 256


@dataclass(frozen=True)
class BucketEntry:
    """Where a bucket has a tensor's shard along `axis`. The shard may be the whole tensor."""

    name: str
    shape: tuple[int, ...]  # the shard's shape
    dtype: str
    offset: int
    axis: int
    shard: ShardIndex
    pieces: range

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Bucket:
    round: int
    slot: slice  # its bytes in the buffer
    entries: list[BucketEntry]

    def overlaps(self, other: "Bucket") -> bool:
        return bool(self.slot.start < other.slot.stop and other.slot.start < self.slot.stop)


@dataclass(frozen=True)
class BucketContents:
    """Shards in the order in which they are sent, cut into buckets."""

    shards: KeptShards
    offsets: Integers  # by shard, in its bucket
    firsts: list[int]  # each bucket's first shard, and then the number of all
    sizes: list[int]  # by bucket

    @classmethod
    def of(cls, shards: KeptShards, tensor_bytes: Integers, limit: int) -> "BucketContents":
        """A shard larger than `limit` has a bucket to itself."""
        starts = np.append(0, aligned(tensor_bytes[shards.tensors] // shards.count, ALIGNMENT).cumsum())
        firsts = [0]
        while (first := firsts[-1]) < len(shards.tensors):
            firsts.append(max(first + 1, int(starts.searchsorted(starts[first] + limit, side="right")) - 1))
        offsets = starts[:-1] - np.repeat(starts[firsts[:-1]], np.diff(firsts))
        return cls(shards, offsets, firsts, np.diff(starts[firsts]).tolist())


@dataclass(frozen=True)
class Delivery:
    """The buckets for an engine worker, as they lie in one buffer."""

    packing: BucketContents
    rounds: list[int]  # by bucket
    starts: list[int]
    buffer_bytes: int

    def buckets(self, table: TensorTable) -> list[Bucket]:
        shards, entries = self.packing.shards, []
        columns = shards.tensors, table.kind[shards.tensors], table.first_piece[shards.tensors], shards.index
        rows = zip(*(own.tolist() for own in (*columns, shards.count, self.packing.offsets)), strict=True)
        for tensor, number, first, index, count, offset in rows:
            kind, shard = table.kinds[number], ShardIndex(index, count)
            pieces = range(first + index * kind.pieces // count, first + (index + 1) * kind.pieces // count)
            entries.append(
                BucketEntry(table.names[tensor], kind.shape_of(count), kind.dtype, offset, kind.axis, shard, pieces)
            )
        each = zip(self.rounds, self.starts, self.packing.sizes, pairwise(self.packing.firsts), strict=True)
        return [Bucket(round_, slice(start, start + size), entries[a:b]) for round_, start, size, (a, b) in each]


def place(sizes: list[int], limit: int) -> tuple[list[int], int]:
    """Where each bucket starts, and the buffer's size. Buckets alternate between the two ends of the buffer.

    Two that are larger than `limit` together overlap, so the second waits until the first has been read.
    """
    pairs = (min(a + b, limit // ALIGNMENT * ALIGNMENT) for a, b in pairwise(sizes))
    buffer_bytes = max([ALIGNMENT, *sizes, *pairs])
    return [(buffer_bytes - size) * (index % 2) for index, size in enumerate(sizes)], buffer_bytes


def aligned[Size: (int, Integers)](size: Size, alignment: int) -> Size:
    return size + -size % alignment
