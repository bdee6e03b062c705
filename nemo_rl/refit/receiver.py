"""An engine worker's side of a refit, which both engines use."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nemo_rl.errors import RunError
from nemo_rl.refit.buckets import Bucket, Delivery
from nemo_rl.refit.checksum import ADAPTER, Digests, PieceChecksums, checksums, digests, start_checksums
from nemo_rl.refit.copies import cut, view
from nemo_rl.refit.delta import DeltaDecoder
from nemo_rl.refit.shared_folder import FolderLink, SharedFolder
from nemo_rl.refit.table import TensorTable
from nemo_rl.refit.transports import NetworkLink, SenderAddress, SharedBuffer, SharedLink
from nemo_rl.refit.weight_sets import WeightSet

ROUNDS_PER_CALL = 32

NamedTensors = list[tuple[str, Tensor]]


def rounds_per_call(sends_deltas: bool) -> int:
    """vLLM answers its heartbeats only between calls, and deltas are for slow networks."""
    return 1 if sends_deltas else ROUNDS_PER_CALL


@dataclass(frozen=True)
class Connection:
    deliveries: dict[WeightSet, tuple[TensorTable, Delivery]]
    endpoint: SenderAddress
    sends_deltas: bool = False


@dataclass(frozen=True)
class Receipt:
    destination: str
    received: PieceChecksums
    loaded: Digests  # what the loader was given
    parameters: Digests  # the model's parameters and its adapter afterwards


class _BucketViews:
    """Made once, since the buffer never moves."""

    def __init__(self, bucket: Bucket, buffer: Tensor) -> None:
        self.bucket, self.slot = bucket, buffer[bucket.slot]
        self.tensors = [(e.name, view(self.slot, e.offset, e.shape, e.dtype)) for e in bucket.entries]
        each = zip(self.tensors, bucket.entries, strict=True)
        self.pieces = [piece for (_, tensor), entry in each for piece in cut(tensor, len(entry.pieces), entry.axis)]
        self.numbers = np.array([number for entry in bucket.entries for number in entry.pieces], np.int32)


class Receiver:
    def __init__(self, name: str, connection: Connection, device: torch.device) -> None:
        self._name = name
        self._device = device
        self.weight_set = WeightSet.MODEL
        self.buckets = {key: delivery.buckets(table) for key, (table, delivery) in connection.deliveries.items()}
        self._last_parameters: Digests = {}
        self._received: list[tuple[_BucketViews, Tensor]] = []  # with the pieces' checksums, on the device
        self._decoder = DeltaDecoder() if connection.sends_deltas else None
        source, signals = connection.endpoint.source, connection.endpoint.signals
        self._link: SharedLink | NetworkLink | FolderLink
        if isinstance(source, SharedBuffer):
            assert signals
            buffer, self._link = source.open(device), SharedLink(signals.connect(), device)
        else:
            size = max(delivery.buffer_bytes for _, delivery in connection.deliveries.values())
            buffer = torch.empty(size, dtype=torch.uint8, device=device)
            if isinstance(source, SharedFolder):
                assert signals
                self._link = FolderLink(source, name, signals.connect())
            else:
                self._link = NetworkLink(source, name, sending=False, device=device)
        self._views = {key: [_BucketViews(bucket, buffer) for bucket in own] for key, own in self.buckets.items()}

    def begin(self, weight_set: WeightSet, parameters: Iterable[tuple[str, Tensor]]) -> None:
        """Under LoRA the frozen base is never sent again, so it must be as the last refit left it, even after sleep."""
        self.weight_set = weight_set
        if weight_set is WeightSet.ADAPTER and self._digests(parameters) != self._last_parameters:
            cause = "its copy of the frozen base has changed since the last refit"
            raise RunError(f"{cause}, so its rollouts would be wrong.")

    @torch.no_grad()
    def receive(self, round_: int, load: Callable[[NamedTensors], object]) -> None:
        """Checksums and loads the buckets of one call's rounds, from this one on. `load` gets views of the buffer."""
        rounds = range(round_, round_ + rounds_per_call(self._decoder is not None))
        arrivals = self._arrivals([own for own in self._views[self.weight_set] if own.bucket.round in rounds])
        try:
            for own in arrivals:
                self._received.append((own, start_checksums(own.pieces, self._device)))
                load(list(own.tensors))
        except Exception:
            # vLLM reports an error only once its other workers have answered, and their rounds wait for this one's.
            with contextlib.suppress(RunError, RuntimeError):
                deque(arrivals, maxlen=0)
            raise

    def _arrivals(self, due: list[_BucketViews]) -> Iterator[_BucketViews]:
        """A bucket is valid until the next is asked for."""
        link, started = self._link, 0
        for index, own in enumerate(due):
            if isinstance(link, SharedLink):
                link.wait()
                yield own
                link.start(own.slot)
            elif self._decoder:
                self._decoder.fill((self.weight_set, own.bucket.round), own.slot, link.receive())
                yield own
            else:
                assert isinstance(link, NetworkLink)
                for coming in due[started : index + 2]:  # the next arrives while this one is loaded
                    if coming is own or not coming.bucket.overlaps(own.bucket):
                        link.start(coming.slot)
                        started += 1
                link.wait()
                yield own

    def receipt(self, parameters: Iterable[tuple[str, Tensor]], adapter: Iterable[Tensor] = ()) -> Receipt:
        blocks, adapter_digest = self._digests(parameters), hash(tuple(checksums(adapter, self._device)))
        if self.weight_set is not WeightSet.DRAFT:
            self._last_parameters = blocks
        received, self._received = self._received, []
        numbers = np.concatenate([np.zeros(0, np.int32), *(own.numbers for own, _ in received)])
        sums = torch.cat([own for _, own in received]).cpu().numpy() if received else np.zeros(0, np.int64)
        names = (entry.name for own, _ in received for entry in own.bucket.entries for _ in entry.pieces)
        loaded = digests(zip(names, sums.tolist(), strict=True))
        return Receipt(self._name, PieceChecksums(numbers, sums), loaded, blocks | {ADAPTER: adapter_digest})

    def _digests(self, tensors: Iterable[tuple[str, Tensor]]) -> Digests:
        named = list(tensors)
        sums = checksums((tensor for _, tensor in named), self._device)
        return digests((name, checksum) for (name, _), checksum in zip(named, sums, strict=True))
