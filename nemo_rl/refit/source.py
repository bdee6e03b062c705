"""A worker that a refit can take weights from: a policy rank, or a reader of stored weights."""

import asyncio
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from nemo_rl.distributed.actor import Worker
from nemo_rl.distributed.process_group import Membership, StoreAddress
from nemo_rl.refit.assembly import Assembler
from nemo_rl.refit.plan import RefitPlan, ShardIndex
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
        """This rank's part of a tensor that `shard_indices` names."""

    def device_identity(self) -> str:
        return device_identity(self.device)

    def plan_refit(self, plans: dict[WeightSet, RefitPlan]) -> None:
        rank = self.member.rank
        self._plans = plans
        self._assemblers = {key: Assembler(plan.holders, plan.buckets_by_rank) for key, plan in plans.items()}
        self._buffer_bytes = max(buffer_bytes(plan.buckets_by_rank[rank]) for plan in plans.values())
        self._served = [name for name, d in plans[WeightSet.MODEL].deliveries.items() if d.sender == rank]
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
        self._links = {name: Link(address, name, sending=True, device=self.device) for name in self._served}

    def checksums(self, weight_set: WeightSet) -> dict[str, list[int]]:
        return self._assemblers[weight_set].checksums(self.tensor, self.device)

    def stage(self, weight_set: WeightSet, round_: int) -> None:
        self._assemblers[weight_set].assemble(round_, self.tensor, self._buffer)
        synchronize(self.device)

    async def transmit(self, weight_set: WeightSet, round_: int) -> None:
        """Sends the staged bucket. The transfer runs in a thread, so that `close_refit_links` can abort it."""
        deliveries = self._plans[weight_set].deliveries
        for name, link in self._links.items():
            await asyncio.to_thread(link.transfer, self._buffer, deliveries[name].buckets[round_])
