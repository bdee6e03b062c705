"""A worker that a refit can take weights from: a policy rank, or a reader of stored weights."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.distributed.host import Worker
from nemo_rl.refit.assembly import Assembler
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
    def tensors(self) -> Mapping[str, Tensor]:
        """The parts that `holdings` names."""

    def device_identity(self) -> str:
        return device_identity(self.device)

    def plan_refit(self, routes: Routes) -> None:
        rank = self.member.rank
        self._assembler, self._buffer_bytes = (
            Assembler(routes.holders, routes.outlets),
            buffer_bytes(routes.outlets[rank]),
        )
        self._deliveries = {name: delivery for name, delivery in routes.deliveries.items() if delivery.outlet == rank}
        self._dtypes = {slot.name: slot.dtype for rounds in routes.outlets for bucket in rounds for slot in bucket}
        self._links: dict[str, Link] = {}

    def share_refit_buffer(self) -> SharedBuffer:
        self._buffer, shared = SharedBuffer.create(self._buffer_bytes, self.device)
        return shared

    def open_refit_links(self, address: StoreAddress) -> None:
        self._buffer = torch.empty(self._buffer_bytes, dtype=torch.uint8, device=self.device)
        self._links = {name: Link(address, name, True, self.device) for name in self._deliveries}

    def checksums(self) -> dict[str, int]:
        """Of this rank's parts, straight from where they are held, so that every later copy is checked."""
        tensors = self.tensors()
        cast = (tensor.to(self.device, getattr(torch, self._dtypes[name])) for name, tensor in tensors.items())
        return dict(zip(tensors, checksums(cast), strict=True))

    def stage(self, round_: int) -> None:
        self._assembler.assemble(round_, self.tensors(), self._buffer)
        synchronize(self.device)

    def transmit(self, round_: int) -> None:
        for name, link in self._links.items():
            link.transfer(self._buffer, self._deliveries[name].buckets[round_])
        synchronize(self.device)
