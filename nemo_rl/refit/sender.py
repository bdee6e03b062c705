"""A trainer rank's side of a refit."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.refit.assembly import Assembler
from nemo_rl.refit.checksum import checksums
from nemo_rl.refit.routes import Routes
from nemo_rl.refit.transports import Link, SharedBuffer, StoreAddress, buffer_bytes, synchronize


class Sender:
    def __init__(self, routes: Routes, device: torch.device) -> None:
        rank = dist.get_rank()
        self._device, self._assembler = device, Assembler(routes.holders, routes.outlets)
        self._served = {name: delivery for name, delivery in routes.deliveries.items() if delivery.outlet == rank}
        self._dtypes = {slot.name: slot.dtype for rounds in routes.outlets for bucket in rounds for slot in bucket}
        self._size = buffer_bytes(routes.outlets[rank])
        self._links: dict[str, Link] = {}

    def share_buffer(self) -> SharedBuffer:
        self._buffer, shared = SharedBuffer.create(self._size, self._device)
        return shared

    def open_links(self, address: StoreAddress) -> None:
        self._buffer = torch.empty(self._size, dtype=torch.uint8, device=self._device)
        self._links = {name: Link(address, name, True, self._device) for name in self._served}

    def checksums(self, tensors: Mapping[str, Tensor]) -> dict[str, int]:
        """Of this rank's parts, straight from the parameters, so that every later copy is checked."""
        cast = (tensor.to(self._device, getattr(torch, self._dtypes[name])) for name, tensor in tensors.items())
        return dict(zip(tensors, checksums(cast), strict=True))

    def stage(self, round_: int, tensors: Mapping[str, Tensor]) -> None:
        self._assembler.assemble(round_, tensors, self._buffer)
        synchronize(self._device)

    def transmit(self, round_: int) -> None:
        for name, link in self._links.items():
            link.transfer(self._buffer, self._served[name].buckets[round_])
        synchronize(self._device)
