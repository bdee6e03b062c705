"""An engine worker's side of a refit. It is the same in both engines."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.refit.checksum import checksums
from nemo_rl.refit.routes import Bucket
from nemo_rl.refit.transports import Link, SharedBuffer, StoreAddress, buffer_bytes, synchronize, view

NamedTensors = list[tuple[str, Tensor]]


@dataclass(frozen=True)
class Connection:
    buckets: list[Bucket]
    source: SharedBuffer | StoreAddress


@dataclass(frozen=True)
class Receipt:
    """What one worker handed to its model, and a digest of the model's parameters afterwards."""

    destination: str
    seen: list[tuple[str, list[int]]]  # with the checksum of each part
    digest: int


class Receiver:
    def __init__(self, name: str, connection: Connection, device: torch.device) -> None:
        self._name, self._buckets, self._device = name, connection.buckets, device
        self._seen: list[tuple[str, list[int]]] = []
        self._link = None
        if isinstance(connection.source, SharedBuffer):
            self._buffer = connection.source.open(device)
        else:
            self._buffer = torch.empty(buffer_bytes(self._buckets), dtype=torch.uint8, device=device)
            self._link = Link(connection.source, name, False, device)

    def receive(self, round_: int, load: Callable[[NamedTensors], object]) -> None:
        slots = {slot.name: slot for slot in self._buckets[round_]}
        tensors = self._fetch(self._buckets[round_])
        parts = [tensor.chunk(slots[name].parts, slots[name].axis) for name, tensor in tensors]
        sums = iter(checksums(part for own in parts for part in own))
        self._seen += [(name, [next(sums) for _ in own]) for (name, _), own in zip(tensors, parts, strict=True)]
        load(tensors)
        synchronize(self._device)  # the outlet is about to overwrite the buffer

    def _fetch(self, bucket: Bucket) -> NamedTensors:
        if self._link:
            self._link.transfer(self._buffer, bucket)
        return [(slot.name, view(self._buffer, slot)) for slot in bucket]

    def receipt(self, parameters: Iterable[Tensor]) -> Receipt:
        seen, self._seen = self._seen, []
        return Receipt(self._name, seen, hash(tuple(checksums(parameters))))
