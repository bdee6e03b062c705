"""A worker that a refit can take weights from: a policy rank, or a reader of stored weights."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.distributed.host import Worker
from nemo_rl.refit.assembly import Assembler
from nemo_rl.refit.cargo import Cargo
from nemo_rl.refit.checksum import checksums
from nemo_rl.refit.routes import Part, Routes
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
        self._dtypes: dict[Cargo, dict[str, str]] = {}  # of the parts that this rank holds
        for cargo, own in routes.items():
            held = {name for name, parts in own.holders.items() if any(rank in ranks for ranks in parts)}
            slots = (slot for rounds in own.outlets for bucket in rounds for slot in bucket)
            self._dtypes[cargo] = {slot.name: slot.dtype for slot in slots if slot.name in held}
        self._links: dict[str, Link] = {}

    def close_refit_links(self) -> None:
        self._links = {}

    def share_refit_buffer(self) -> SharedBuffer:
        self._buffer, shared = SharedBuffer.create(self._buffer_bytes, self.device)
        return shared

    def open_refit_links(self, address: StoreAddress) -> None:
        self._buffer = torch.empty(self._buffer_bytes, dtype=torch.uint8, device=self.device)
        self._links = {name: Link(address, name, True, self.device) for name in self._served}

    def checksums(self, cargo: Cargo) -> dict[str, int]:
        """Of this rank's parts, straight from where they are held, so that every later copy is checked."""
        dtypes = self._dtypes[cargo]
        cast = (self.tensor(name).to(self.device, getattr(torch, dtype)) for name, dtype in dtypes.items())
        return dict(zip(dtypes, checksums(cast, self.device), strict=True))

    def stage(self, cargo: Cargo, round_: int) -> None:
        self._assemblers[cargo].assemble(round_, self.tensor, self._buffer)
        synchronize(self.device)

    def transmit(self, cargo: Cargo, round_: int) -> None:
        for name, link in self._links.items():
            link.transfer(self._buffer, self._routes[cargo].deliveries[name].buckets[round_])
        synchronize(self.device)
