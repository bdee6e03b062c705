"""Resharding between trainer ranks. In a round, one all-to-all carries the pieces of every sender's bucket."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.refit.buckets import Bucket, aligned
from nemo_rl.refit.checksum import PieceChecksums, start_checksums
from nemo_rl.refit.copies import copy_all, cut, view
from nemo_rl.refit.routing import PIECE_ALIGNMENT, RankPlan
from nemo_rl.refit.table import TensorTable

_BATCH_BYTES = 2**28  # a part may be a temporary, which stays alive until its batch is launched

Parts = Callable[[str], Tensor]  # gives this rank's part of a tensor, which may mean merging it or reading it


@dataclass
class _Round:
    sent: list[int]  # bytes, by rank
    received: list[int]
    # By tensor: a piece's index in this rank's part, and its place in the bucket or its offset in what is sent.
    own: defaultdict[int, list[tuple[int, Tensor | int]]] = field(default_factory=lambda: defaultdict(list))
    arriving: list[tuple[Tensor, int, str]] = field(default_factory=list)  # a place, an offset and a type
    bucket: Bucket | None = None
    readers: list[str] = field(default_factory=list)


class Assembler:
    def __init__(self, table: TensorTable, plan: RankPlan, buffer: Tensor, rank: int, ranks: int) -> None:
        self._table, self._buffer, self._rank, self._ranks = table, buffer, rank, ranks
        self._held = plan.held
        self._held_tensors: list[int] = np.unique(table.tensors_of(plan.held)).tolist()
        self._kinds = {tensor: table.kinds[table.kind[tensor]] for tensor in self._held_tensors}
        self._sums: list[Tensor] = []
        self._summed: dict[int, None] = {}  # the tensors of those sums, as an ordered set
        self.rounds = [_Round([0] * ranks, [0] * ranks) for _ in range(plan.rounds)]
        for route in plan.routes:
            sources = iter(route.sources.tolist())
            for bucket in route.delivery.buckets(table):
                self.rounds[bucket.round].bucket, self.rounds[bucket.round].readers = bucket, route.readers
                self._plan_gathering(bucket, sources)
        ends = [0] * plan.rounds
        for round_, sender, piece, tensor in np.vstack([plan.outgoing, table.tensors_of(plan.outgoing[2])]).T.tolist():
            kind, own = self._kinds[tensor], self.rounds[round_]
            own.own[tensor].append((self._index_in_part(tensor, piece), ends[round_]))
            own.sent[sender] += (size := aligned(kind.nbytes // kind.pieces, PIECE_ALIGNMENT))
            ends[round_] += size

    def _plan_gathering(self, bucket: Bucket, sources: Iterable[int]) -> None:
        round_, slot, remote = self.rounds[bucket.round], self._buffer[bucket.slot], []
        tensors = self._table.tensors_of(np.array([entry.pieces.start for entry in bucket.entries])).tolist()
        for tensor, entry in zip(tensors, bucket.entries, strict=True):
            places = cut(view(slot, entry.offset, entry.shape, entry.dtype), len(entry.pieces), entry.axis)
            for piece, place, source in zip(entry.pieces, places, sources, strict=False):
                if source == self._rank:
                    round_.own[tensor].append((self._index_in_part(tensor, piece), place))
                else:
                    remote.append((source, place, entry.dtype))
        offset = 0
        for source, place, dtype in sorted(remote, key=lambda own: own[0]):
            round_.arriving.append((place, offset, dtype))
            round_.received[source] += (size := aligned(place.nbytes, PIECE_ALIGNMENT))
            offset += size

    def _index_in_part(self, tensor: int, piece: int) -> int:
        kind = self._kinds[tensor]
        return (piece - int(self._table.first_piece[tensor])) % (kind.pieces // kind.parts)

    @torch.no_grad()
    def assemble(self, round_: _Round, parts: Parts) -> None:
        """Fills this rank's bucket, if it has one. Every rank calls this for every round."""
        if self._ranks == 1:
            self._take(round_.own.items(), parts, self._buffer)
            return
        outgoing, incoming = (self._buffer.new_empty(sum(own)) for own in (round_.sent, round_.received))
        self._take(round_.own.items(), parts, outgoing)
        dist.all_to_all_single(incoming, outgoing, round_.received, round_.sent)
        copy_all((place, view(incoming, offset, place.shape, dtype)) for place, offset, dtype in round_.arriving)

    @torch.no_grad()
    def checksums(self, parts: Parts) -> PieceChecksums:
        """Ends a refit. Pieces that other replicas supplied are checksummed too, so that drift between them shows."""
        self._take([(tensor, []) for tensor in self._held_tensors if tensor not in self._summed], parts, self._buffer)
        counts = [self._kinds[tensor].pieces // self._kinds[tensor].parts for tensor in self._summed]
        in_order = np.argsort(np.repeat(list(self._summed), counts), kind="stable")
        sums = torch.cat(self._sums).cpu().numpy() if self._sums else np.zeros(0, np.int64)
        self._sums, self._summed = [], {}
        return PieceChecksums(self._held, sums[in_order])

    def _take(self, uses: Iterable[tuple[int, list[tuple[int, Tensor | int]]]], parts: Parts, outgoing: Tensor) -> None:
        """A part is checksummed where it is held, at its first use, so that every later copy is checked."""
        copies: list[tuple[Tensor, Tensor]] = []
        unsummed: list[Tensor] = []
        device, size = self._buffer.device, 0
        for tensor, targets in uses:
            kind = self._kinds[tensor]
            part = parts(self._table.names[tensor]).to(device, getattr(torch, kind.dtype))
            assert part.shape == kind.shape_of(kind.parts), f"{self._table.names[tensor]} is held as {part.shape}"
            pieces = cut(part, kind.pieces // kind.parts, kind.axis)
            if tensor not in self._summed:
                self._summed[tensor] = None
                unsummed += pieces
            for index, target in targets:
                place = view(outgoing, target, pieces[0].shape, kind.dtype) if isinstance(target, int) else target
                copies.append((place, pieces[index]))
            if (size := size + part.nbytes) >= _BATCH_BYTES:
                self._launch(copies, unsummed)
                copies, unsummed, size = [], [], 0
        self._launch(copies, unsummed)

    def _launch(self, copies: list[tuple[Tensor, Tensor]], unsummed: list[Tensor]) -> None:
        copy_all(copies)
        if unsummed:
            self._sums.append(start_checksums(unsummed, self._buffer.device))
