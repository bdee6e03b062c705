"""Resharding between trainer ranks: each sender gathers one bucket from the ranks that hold the tensors' parts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.refit.checksum import checksums
from nemo_rl.refit.plan import Bucket, BucketEntry, Holders
from nemo_rl.refit.transports import view


@dataclass(frozen=True)
class _TensorPiece:
    """Piece `index` of the `count` equal pieces in the part of a tensor that rank `source` holds."""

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
    def __init__(self, holders: Holders, buckets_by_rank: list[list[Bucket]]) -> None:
        self._rank = dist.get_rank()
        self._holders = holders
        self._buckets = buckets_by_rank[self._rank]  # one for each round
        self._sends: list[list[tuple[int, _TensorPiece]]] = [[] for _ in self._buckets]
        self._local: dict[str, _TensorPiece] = {}  # any one piece of each tensor that this rank holds a part of
        held = {name for name, parts in holders.items() if any(self._rank in ranks for ranks in parts)}
        for rank, buckets in enumerate(buckets_by_rank):
            for sends, bucket in zip(self._sends, buckets, strict=True):
                pieces = [piece for entry in bucket if entry.name in held for piece in self._pieces(entry, rank)]
                sends += [(rank, piece) for piece in pieces if piece.source == self._rank != rank]
                self._local |= {piece.name: piece for piece in pieces}

    def _pieces(self, entry: BucketEntry, gatherer: int) -> Iterator[_TensorPiece]:
        parts, first = self._holders[entry.name], entry.shard.index * entry.pieces
        count = entry.shard.count * entry.pieces // len(parts)
        for piece in range(first, first + entry.pieces):
            ranks = parts[piece // count]
            source = gatherer if gatherer in ranks else ranks[gatherer % len(ranks)]
            yield _TensorPiece(source, entry.name, entry.dtype, entry.axis, piece % count, count)

    def checksums(self, local_part: Callable[[str], Tensor], device: torch.device) -> dict[str, list[int]]:
        """Each local piece's checksum, taken where the piece is held, so that every later copy is checked."""
        parts = ((p, local_part(name).to(device, getattr(torch, p.dtype))) for name, p in self._local.items())
        sums = iter(checksums((chunk for p, part in parts for chunk in part.chunk(p.count, p.axis)), device))
        return {name: [next(sums) for _ in range(piece.count)] for name, piece in self._local.items()}

    @torch.no_grad()
    def assemble(self, round_: int, local_part: Callable[[str], Tensor], buffer: Tensor) -> None:
        """Fills `buffer` with this rank's bucket. Every rank calls this for every round."""
        operations, staged, outgoing = [], [], {}
        sent_part = cache(local_part)  # a part may be merged, or read from disk, at each call
        for rank, piece in self._sends[round_]:
            if piece not in outgoing:
                values = piece.cut(sent_part(piece.name))
                outgoing[piece] = values.to(buffer.device, getattr(torch, piece.dtype)).contiguous()
            operations.append(dist.P2POp(dist.isend, outgoing[piece].view(-1).view(torch.uint8), rank))
        sent_part.cache_clear()
        for entry in self._buckets[round_]:
            targets = view(buffer, entry).chunk(entry.pieces, entry.axis)
            for piece, target in zip(self._pieces(entry, self._rank), targets, strict=True):
                if piece.source == self._rank:
                    target.copy_(piece.cut(local_part(entry.name)))
                    continue
                incoming = target if target.is_contiguous() else target.new_empty(target.shape)
                operations.append(dist.P2POp(dist.irecv, incoming.view(-1).view(torch.uint8), piece.source))
                if incoming is not target:
                    staged.append((target, incoming))
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()
        for target, incoming in staged:
            target.copy_(incoming)
