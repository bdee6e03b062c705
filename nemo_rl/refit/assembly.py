"""Between trainer ranks: each gathers one bucket of whole tensors from the ranks that hold their parts."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.refit.routes import Bucket, Holders, Slot
from nemo_rl.refit.transports import view


class Assembler:
    def __init__(self, holders: Holders, buckets: list[list[Bucket]]) -> None:
        """`buckets` has every rank's, round by round."""
        self._rank, self._holders, self._own = dist.get_rank(), holders, buckets[dist.get_rank()]
        self._sends: list[list[tuple[int, Slot]]] = [[] for _ in self._own]
        part_of = {
            name: index for name, parts in holders.items() for index, ranks in enumerate(parts) if self._rank in ranks
        }
        for rank, rounds in enumerate(buckets):
            for sends, bucket in zip(self._sends, rounds, strict=True):
                held = (slot for slot in bucket if slot.name in part_of and rank != self._rank)
                sends += [(rank, s) for s in held if self._source(s, part_of[s.name], rank) == self._rank]

    def _source(self, slot: Slot, part: int, receiver: int) -> int:
        ranks = self._holders[slot.name][part]
        return receiver if receiver in ranks else ranks[receiver % len(ranks)]

    @torch.no_grad()
    def assemble(self, round_: int, own_part: Callable[[str], Tensor], buffer: Tensor) -> None:
        """Every rank calls this for every round."""
        operations, staged, outgoing = [], [], {}
        for rank, slot in self._sends[round_]:
            if slot.name not in outgoing:
                outgoing[slot.name] = own_part(slot.name).to(buffer.device, getattr(torch, slot.dtype)).contiguous()
            operations.append(dist.P2POp(dist.isend, outgoing[slot.name], rank))
        for slot in self._own[round_]:
            for part, target in enumerate(view(buffer, slot).chunk(slot.parts, slot.axis)):
                source = self._source(slot, part, self._rank)
                if source == self._rank:
                    target.copy_(own_part(slot.name))
                    continue
                landing = target if target.is_contiguous() else target.new_empty(target.shape)
                operations.append(dist.P2POp(dist.irecv, landing, source))
                if landing is not target:
                    staged.append((target, landing))
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()
        for target, landing in staged:
            target.copy_(landing)
