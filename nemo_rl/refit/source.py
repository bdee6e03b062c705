"""A worker that a refit can take weights from: a policy rank, or a reader of stored weights."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from nemo_rl.distributed.actor import Worker
from nemo_rl.distributed.process_group import Membership, StoreAddress
from nemo_rl.refit.assembly import Assembler
from nemo_rl.refit.checksum import checksums
from nemo_rl.refit.plan import BucketEntry, RefitPlan, ShardIndex
from nemo_rl.refit.transports import Link, SharedBuffer, buffer_bytes, device_identity, synchronize
from nemo_rl.refit.weight_sets import WeightSet


class WeightSource(Worker, ABC):
    def __init__(self, member: Membership, device: torch.device) -> None:
        self.member = member
        self.device = device

    @abstractmethod
    def shard_indices(self) -> dict[str, ShardIndex]: ...

    @abstractmethod
    def tensor(self, name: str) -> Tensor:
        """A part that `holdings` names."""

    def device_identity(self) -> str:
        return device_identity(self.device)

    def plan_refit(self, plans: dict[WeightSet, RefitPlan]) -> None:
        rank, model = self.member.rank, plans[WeightSet.MODEL]
        self._plans, self._assemblers = plans, {c: Assembler(own.holders, own.senders) for c, own in plans.items()}
        self._buffer_bytes = max(buffer_bytes(own.senders[rank]) for own in plans.values())
        self._served = [name for name, delivery in model.deliveries.items() if delivery.sender == rank]
        self._held: dict[
            WeightSet, dict[str, BucketEntry]
        ] = {}  # any one slot of each tensor that this rank has a part of
        for weight_set, own in plans.items():
            held = {name for name, parts in own.holders.items() if any(rank in ranks for ranks in parts)}
            slots = (slot for rounds in own.senders for bucket in rounds for slot in bucket)
            self._held[weight_set] = {slot.name: slot for slot in slots if slot.name in held}
        self._links: dict[str, Link] = {}

    def close_refit_links(self) -> None:
        links, self._links = self._links, {}
        for link in links.values():
            link.abort()

    def share_refit_buffer(self) -> SharedBuffer:
        self._buffer, shared = SharedBuffer.create(self._buffer_bytes, self.device)
        return shared

    def open_refit_links(self, address: StoreAddress) -> None:
        self._buffer = torch.empty(self._buffer_bytes, dtype=torch.uint8, device=self.device)
        self._links = {name: Link(address, name, True, self.device) for name in self._served}

    def checksums(self, weight_set: WeightSet) -> dict[str, list[int]]:
        """Of the pieces of this rank's parts, straight from where they are held, so every later copy is checked."""
        held, holders = self._held[weight_set], self._plans[weight_set].holders
        counts = {name: slot.shard.count * slot.pieces // len(holders[name]) for name, slot in held.items()}

        def pieces() -> Iterator[Tensor]:
            for name, slot in held.items():
                yield from self.tensor(name).to(self.device, getattr(torch, slot.dtype)).chunk(counts[name], slot.axis)

        sums = iter(checksums(pieces(), self.device))
        return {name: [next(sums) for _ in range(count)] for name, count in counts.items()}

    def stage(self, weight_set: WeightSet, round_: int) -> None:
        self._assemblers[weight_set].assemble(round_, self.tensor, self._buffer)
        synchronize(self.device)

    async def transmit(self, weight_set: WeightSet, round_: int) -> None:
        """In a thread, so that `close_refit_links` can end it."""
        for name, link in self._links.items():
            await asyncio.to_thread(
                link.transfer, self._buffer, self._plans[weight_set].deliveries[name].buckets[round_]
            )
