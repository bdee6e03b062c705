"""A worker that a refit can take weights from: a policy rank, or a reader of stored weights."""

import asyncio
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.distributed.actor import Worker
from nemo_rl.distributed.process_group import Membership, StoreAddress
from nemo_rl.kernels.quantised import QuantisedMatrix
from nemo_rl.refit.assembly import Assembler
from nemo_rl.refit.delta import DeltaEncoder, spans_of
from nemo_rl.refit.encoding import PartEncoder, RefitEncoding
from nemo_rl.refit.plan import RefitPlan, ShardIndex
from nemo_rl.refit.shared_folder import FolderLink, SharedFolder
from nemo_rl.refit.transports import Link, SharedBuffer, buffer_bytes, device_identity, synchronize
from nemo_rl.refit.weight_sets import WeightSet


@dataclass(frozen=True)
class Traffic:
    """The bytes that a sender's deltas took, and those that a full refit would have taken."""

    sent: int
    full: int


class WeightSource(Worker, ABC):
    def __init__(self, member: Membership, device: torch.device) -> None:
        self.member = member
        self.device = device

    @abstractmethod
    def shard_indices(self) -> dict[str, ShardIndex]: ...

    @abstractmethod
    def tensor(self, name: str) -> Tensor | QuantisedMatrix:
        """This rank's part of a tensor that `shard_indices` names, as it is held."""

    def device_identity(self) -> str:
        return device_identity(self.device)

    def plan_refit(self, plans: dict[WeightSet, RefitPlan], encodings: dict[WeightSet, RefitEncoding]) -> None:
        rank, parts = self.member.rank, self.shard_indices()
        self._encoders = {key: PartEncoder(own, parts, self.tensor, self.device) for key, own in encodings.items()}
        self._plans = plans
        self._assemblers = {key: Assembler(plan.holders, plan.buckets_by_rank) for key, plan in plans.items()}
        self._buffer_bytes = max(buffer_bytes(plan.buckets_by_rank[rank]) for plan in plans.values())
        self._served = [name for name, d in plans[WeightSet.MODEL].deliveries.items() if d.sender == rank]
        self._links: dict[str, Link | FolderLink] = {}
        self._deltas = DeltaEncoder()  # empty, so a connection's first refit is whole

    def close_refit_links(self) -> None:
        links, self._links = self._links, {}
        for link in links.values():
            link.abort()

    def share_refit_buffer(self) -> SharedBuffer:
        self._buffer, shared = SharedBuffer.create(self._buffer_bytes, self.device)
        return shared

    def open_refit_links(self, address: StoreAddress | SharedFolder) -> None:
        self._buffer = torch.empty(self._buffer_bytes, dtype=torch.uint8, device=self.device)
        if isinstance(address, SharedFolder):
            self._links = {name: FolderLink(address, name) for name in self._served}
        else:
            self._links = {name: Link(address, name, sending=True, device=self.device) for name in self._served}

    def checksums(self, weight_set: WeightSet) -> dict[str, list[int]]:
        """Begins a refit. Every rank calls this."""
        self._encoders[weight_set].find_scales()
        return self._assemblers[weight_set].checksums(self._encoders[weight_set].part, self.device)

    def stage(self, weight_set: WeightSet, round_: int) -> None:
        self._assemblers[weight_set].assemble(round_, self._encoders[weight_set].part, self._buffer)
        synchronize(self.device)

    async def transmit(self, weight_set: WeightSet, round_: int) -> None:
        """Sends the staged bucket. The transfer runs in a thread, so that `close_refit_links` can abort it."""
        deliveries = self._plans[weight_set].deliveries
        for name, link in self._links.items():
            assert isinstance(link, Link)
            await asyncio.to_thread(link.transfer, self._buffer, deliveries[name].buckets[round_])

    async def transmit_delta(self, weight_set: WeightSet, round_: int) -> Traffic:
        """As `transmit`, but sends only what differs from this round of the last refit."""
        links, deliveries = self._links, self._plans[weight_set].deliveries
        buckets, sent = {name: deliveries[name].buckets[round_] for name in links}, 0
        for name, message in self._deltas.messages((weight_set, round_), self._buffer, buckets):
            await asyncio.to_thread(links[name].send, message)
            sent += len(message)
        return Traffic(sent, sum(end - start for bucket in buckets.values() for start, end in spans_of(bucket)))
