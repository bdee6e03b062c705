"""Between trainer ranks: each gathers one bucket from the ranks that hold the tensors' parts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.refit.plan import Bucket, BucketEntry, Holders
from nemo_rl.refit.transports import view


@dataclass(frozen=True)
class _Piece:
    """Piece `index` of the `count` in a holder's part."""

    source: int
    name: str
    dtype: str
    axis: int
    index: int
    count: int

    def cut(self, part: Tensor) -> Tensor:
        size = part.shape[self.axis] // self.count
        return part.narrow(self.axis, self.index * size, size)


class Assembler:
    def __init__(self, holders: Holders, buckets: list[list[Bucket]]) -> None:
        """`buckets` has every rank's, round by round."""
        self._rank, self._holders, self._own = dist.get_rank(), holders, buckets[dist.get_rank()]
        self._sends: list[list[tuple[int, _Piece]]] = [[] for _ in self._own]
        held = {name for name, parts in holders.items() if any(self._rank in ranks for ranks in parts)}
        for rank, rounds in enumerate(buckets):
            for sends, bucket in zip(self._sends, rounds, strict=True):
                slots = (slot for slot in bucket if slot.name in held and rank != self._rank)
                sends += [(rank, p) for slot in slots for p in self._pieces(slot, rank) if p.source == self._rank]

    def _pieces(self, slot: BucketEntry, receiver: int) -> Iterator[_Piece]:
        parts, first = self._holders[slot.name], slot.shard.index * slot.pieces
        count = slot.shard.count * slot.pieces // len(parts)
        for piece in range(first, first + slot.pieces):
            ranks = parts[piece // count]
            source = receiver if receiver in ranks else ranks[receiver % len(ranks)]
            yield _Piece(source, slot.name, slot.dtype, slot.axis, piece % count, count)

    @torch.no_grad()
    def assemble(self, round_: int, own_part: Callable[[str], Tensor], buffer: Tensor) -> None:
        """Every rank calls this for every round."""
        operations, staged, outgoing = [], [], {}
        sent_part = cache(own_part)  # it may be merged, or read from disk, at each call
        for rank, piece in self._sends[round_]:
            if piece not in outgoing:
                own = piece.cut(sent_part(piece.name))
                outgoing[piece] = own.to(buffer.device, getattr(torch, piece.dtype)).contiguous()
            operations.append(dist.P2POp(dist.isend, outgoing[piece], rank))
        sent_part.cache_clear()
        for slot in self._own[round_]:
            targets = view(buffer, slot).chunk(slot.pieces, slot.axis)
            for piece, target in zip(self._pieces(slot, self._rank), targets, strict=True):
                if piece.source == self._rank:
                    target.copy_(piece.cut(own_part(slot.name)))
                    continue
                landing = target if target.is_contiguous() else target.new_empty(target.shape)
                operations.append(dist.P2POp(dist.irecv, landing, piece.source))
                if landing is not target:
                    staged.append((target, landing))
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()
        for target, landing in staged:
            target.copy_(landing)
