"""An engine worker's side of a refit, which both engines use."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.distributed.process_group import StoreAddress
from nemo_rl.errors import RunError
from nemo_rl.refit.checksum import ADAPTER, Digests, checksums, digests
from nemo_rl.refit.delta import DeltaDecoder
from nemo_rl.refit.plan import Bucket
from nemo_rl.refit.shared_folder import FolderLink, SharedFolder
from nemo_rl.refit.transports import Link, SharedBuffer, buffer_bytes, synchronize, view
from nemo_rl.refit.weight_sets import WeightSet

NamedTensors = list[tuple[str, Tensor]]


@dataclass(frozen=True)
class Connection:
    buckets: dict[WeightSet, list[Bucket]]
    source: SharedBuffer | StoreAddress | SharedFolder
    sends_deltas: bool = False


@dataclass(frozen=True)
class Receipt:
    destination: str
    received: list[tuple[str, list[int]]]  # each tensor that arrived, with the checksum of each piece
    loaded: Digests  # what the loader was given
    parameters: Digests  # the model's parameters and its adapter afterwards


class Receiver:
    def __init__(self, name: str, connection: Connection, device: torch.device) -> None:
        self._name = name
        self._buckets = connection.buckets
        self._device = device
        self.weight_set = WeightSet.MODEL
        self._last_parameters: Digests = {}
        self._loaded: list[tuple[str, int]] = []
        self._received: list[tuple[str, list[int]]] = []
        self._link: Link | FolderLink | None = None
        self._decoder = DeltaDecoder() if connection.sends_deltas else None
        if isinstance(connection.source, SharedBuffer):
            self._buffer = connection.source.open(device)
        else:
            size = max(map(buffer_bytes, self._buckets.values()))
            self._buffer = torch.empty(size, dtype=torch.uint8, device=device)
            if isinstance(connection.source, SharedFolder):
                self._link = FolderLink(connection.source, name)
            else:
                self._link = Link(connection.source, name, sending=False, device=device)

    def begin(self, weight_set: WeightSet, parameters: Iterable[tuple[str, Tensor]]) -> None:
        """Under LoRA the frozen base is never sent again, so it must be as the last refit left it, even after sleep."""
        self.weight_set = weight_set
        if weight_set is WeightSet.ADAPTER and digests(self._checksums(parameters)) != self._last_parameters:
            cause = "its copy of the frozen base has changed since the last refit"
            raise RunError(f"{cause}, so its rollouts would be wrong.")

    def receive(self, round_: int, load: Callable[[NamedTensors], object]) -> None:
        """Checksums one bucket and loads it. The tensors that `load` gets are views of the buffer."""
        bucket = self._buckets[self.weight_set][round_]
        entries, tensors = {entry.name: entry for entry in bucket}, self._read(bucket)
        pieces = (piece for name, t in tensors for piece in t.chunk(entries[name].pieces, entries[name].axis))
        sums = iter(checksums(pieces, self._device))
        received = [(name, [next(sums) for _ in range(entries[name].pieces)]) for name, _ in tensors]
        self._received += received
        self._loaded += [(name, hash(tuple(by_piece))) for name, by_piece in received]
        load(tensors)
        synchronize(self._device)  # the sender is about to overwrite the buffer

    def _read(self, bucket: Bucket) -> NamedTensors:
        if self._decoder and self._link and bucket:
            self._decoder.fill((self.weight_set, bucket[0]), self._buffer, bucket, self._link.receive())
        elif isinstance(self._link, Link):
            self._link.transfer(self._buffer, bucket)
        return [(entry.name, view(self._buffer, entry)) for entry in bucket]

    def receipt(self, parameters: Iterable[tuple[str, Tensor]], adapter: Iterable[Tensor] = ()) -> Receipt:
        blocks, adapter_digest = digests(self._checksums(parameters)), hash(tuple(checksums(adapter, self._device)))
        if self.weight_set is not WeightSet.DRAFT:
            self._last_parameters = blocks
        receipt = Receipt(self._name, self._received, digests(self._loaded), blocks | {ADAPTER: adapter_digest})
        self._received, self._loaded = [], []
        return receipt

    def _checksums(self, tensors: Iterable[tuple[str, Tensor]]) -> list[tuple[str, int]]:
        named = list(tensors)
        sums = checksums((tensor for _, tensor in named), self._device)
        return [(name, checksum) for (name, _), checksum in zip(named, sums, strict=True)]
