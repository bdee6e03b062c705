"""An engine worker's side of a refit. It is the same in both engines."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.errors import RunError
from nemo_rl.refit.cargo import Cargo
from nemo_rl.refit.checksum import checksums
from nemo_rl.refit.routes import Bucket
from nemo_rl.refit.transports import Link, SharedBuffer, StoreAddress, buffer_bytes, synchronize, view

NamedTensors = list[tuple[str, Tensor]]


@dataclass(frozen=True)
class Connection:
    buckets: dict[Cargo, list[Bucket]]
    source: SharedBuffer | StoreAddress


@dataclass(frozen=True)
class Receipt:
    """What one worker handed to its model, and digests of the model's parameters and its adapter afterwards."""

    destination: str
    seen: list[tuple[str, list[int]]]  # with the checksum of each part
    digest: int
    adapter_digest: int = 0


class Receiver:
    def __init__(self, name: str, connection: Connection, device: torch.device) -> None:
        self._name, self._cargoes, self._device = name, connection.buckets, device
        self.cargo, self._last_digest = Cargo.MODEL, 0
        self._seen: list[tuple[str, list[int]]] = []
        self._link = None
        if isinstance(connection.source, SharedBuffer):
            self._buffer = connection.source.open(device)
        else:
            size = max(map(buffer_bytes, self._cargoes.values()))
            self._buffer = torch.empty(size, dtype=torch.uint8, device=device)
            self._link = Link(connection.source, name, False, device)

    def begin(self, cargo: Cargo, parameters: Iterable[Tensor]) -> None:
        """The frozen base is never sent again, so it must be as the last refit left it, sleep or no sleep."""
        self.cargo = cargo
        if cargo is Cargo.ADAPTER and self._digest(parameters) != self._last_digest:
            raise RunError(
                "its copy of the frozen base has changed since the last refit, so its rollouts would be wrong."
            )

    def receive(self, round_: int, load: Callable[[NamedTensors], object]) -> None:
        bucket = self._cargoes[self.cargo][round_]
        slots, tensors = {slot.name: slot for slot in bucket}, self._fetch(bucket)
        parts = [tensor.chunk(slots[name].parts, slots[name].axis) for name, tensor in tensors]
        sums = iter(checksums((part for own in parts for part in own), self._device))
        self._seen += [(name, [next(sums) for _ in own]) for (name, _), own in zip(tensors, parts, strict=True)]
        load(tensors)
        synchronize(self._device)  # the outlet is about to overwrite the buffer

    def _fetch(self, bucket: Bucket) -> NamedTensors:
        if self._link:
            self._link.transfer(self._buffer, bucket)
        return [(slot.name, view(self._buffer, slot)) for slot in bucket]

    def receipt(self, parameters: Iterable[Tensor], adapter: Iterable[Tensor] = ()) -> Receipt:
        receipt, self._seen = Receipt(self._name, self._seen, self._digest(parameters), self._digest(adapter)), []
        if self.cargo is not Cargo.DRAFT:
            self._last_digest = receipt.digest
        return receipt

    def _digest(self, tensors: Iterable[Tensor]) -> int:
        return hash(tuple(checksums(tensors, self._device)))
