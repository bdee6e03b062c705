"""A worker that a refit can take weights from: a policy rank, or a reader of stored weights."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.distributed.host import Worker
from nemo_rl.refit.assembly import Assembler
from nemo_rl.refit.cargo import Cargo
from nemo_rl.refit.checksum import checksums
from nemo_rl.refit.routes import Part, Routes, Slot
from nemo_rl.refit.transports import Link, SharedBuffer, StoreAddress, buffer_bytes, device_identity, synchronize


@dataclass(frozen=True)
class Membership:
    rank: int
    ranks: int
    store: StoreAddress
    on_gpu: bool


class WeightSource(Worker, ABC):
    def __init__(self, member: Membership) -> None:
        self.member, self.timeout = member, timedelta(seconds=member.store.timeout_s)
        self.device = torch.device("cuda", 0) if member.on_gpu else torch.device("cpu")
        if member.on_gpu:
            torch.cuda.set_device(self.device)
        store = member.store.connect() if member.rank else member.store.serve()
        backend = "nccl" if member.on_gpu else "gloo"
        dist.init_process_group(backend, None, self.timeout, member.ranks, member.rank, store)
        # NCCL makes its communicator in the first call, which every rank must join; a refit's sends would not do.
        dist.all_reduce(torch.zeros(1, device=self.device))

    @abstractmethod
    def holdings(self) -> dict[str, Part]: ...

    @abstractmethod
    def tensor(self, name: str) -> Tensor:
        """A part that `holdings` names."""

    def device_identity(self) -> str:
        return device_identity(self.device)

    def plan_refit(self, routes: dict[Cargo, Routes]) -> None:
        rank, model = self.member.rank, routes[Cargo.MODEL]
        self._routes, self._assemblers = routes, {c: Assembler(own.holders, own.outlets) for c, own in routes.items()}
        self._buffer_bytes = max(buffer_bytes(own.outlets[rank]) for own in routes.values())
        self._served = [name for name, delivery in model.deliveries.items() if delivery.outlet == rank]
        self._held: dict[Cargo, dict[str, Slot]] = {}  # any one slot of each tensor that this rank has a part of
        for cargo, own in routes.items():
            held = {name for name, parts in own.holders.items() if any(rank in ranks for ranks in parts)}
            slots = (slot for rounds in own.outlets for bucket in rounds for slot in bucket)
            self._held[cargo] = {slot.name: slot for slot in slots if slot.name in held}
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

    def checksums(self, cargo: Cargo) -> dict[str, list[int]]:
        """Of the pieces of this rank's parts, straight from where they are held, so every later copy is checked."""
        held, holders = self._held[cargo], self._routes[cargo].holders
        counts = {name: slot.shard.count * slot.pieces // len(holders[name]) for name, slot in held.items()}

        def pieces() -> Iterator[Tensor]:
            for name, slot in held.items():
                yield from self.tensor(name).to(self.device, getattr(torch, slot.dtype)).chunk(counts[name], slot.axis)

        sums = iter(checksums(pieces(), self.device))
        return {name: [next(sums) for _ in range(count)] for name, count in counts.items()}

    def stage(self, cargo: Cargo, round_: int) -> None:
        self._assemblers[cargo].assemble(round_, self.tensor, self._buffer)
        synchronize(self.device)

    async def transmit(self, cargo: Cargo, round_: int) -> None:
        """In a thread, so that `close_refit_links` can end it."""
        for name, link in self._links.items():
            await asyncio.to_thread(link.transfer, self._buffer, self._routes[cargo].deliveries[name].buckets[round_])
