"""A trainer rank's side of a refit: it takes part in every round, and hands its buckets to its engine workers."""

import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.distributed.process_group import Membership, StoreAddress
from nemo_rl.errors import RunError
from nemo_rl.refit.assembly import Assembler
from nemo_rl.refit.buckets import ALIGNMENT, Bucket
from nemo_rl.refit.checksum import PieceChecksums
from nemo_rl.refit.delta import DeltaEncoder
from nemo_rl.refit.encoding import PartEncoder
from nemo_rl.refit.routing import RankPlan
from nemo_rl.refit.shared_folder import FolderLink, SharedFolder
from nemo_rl.refit.signals import SignalListener
from nemo_rl.refit.table import TensorTable
from nemo_rl.refit.transports import NetworkLink, SenderAddress, SharedBuffer, SharedLink
from nemo_rl.refit.weight_sets import WeightSet


@dataclass(frozen=True)
class Transport:
    store: StoreAddress | SharedFolder | None  # where the two sides meet; None if they share memory
    sends_deltas: bool = False


@dataclass(frozen=True)
class SenderReport:
    checksums: PieceChecksums
    delta_bytes: int
    full_bytes: int  # that the same buckets would have taken without deltas


class Sender:
    def __init__(
        self,
        member: Membership,
        host: str,
        device: torch.device,
        sets: Mapping[WeightSet, tuple[TensorTable, RankPlan, PartEncoder]],
        transport: Transport,
    ) -> None:
        routes = [route for _, plan, _ in sets.values() for route in plan.routes]
        size, store = max((route.delivery.buffer_bytes for route in routes), default=ALIGNMENT), transport.store
        source: SharedBuffer | StoreAddress | SharedFolder
        if store is None:
            self._buffer, source = SharedBuffer.create(size, device)
        else:
            self._buffer, source = torch.empty(size, dtype=torch.uint8, device=device), store
        self._sets = {
            key: (Assembler(table, plan, self._buffer, member.rank, member.ranks), encoder)
            for key, (table, plan, encoder) in sets.items()
        }
        readers = dict.fromkeys(name for route in routes for name in route.readers)
        self._listeners = {} if isinstance(store, StoreAddress) else {name: SignalListener(host) for name in readers}
        addresses = {name: listener.address for name, listener in self._listeners.items()}
        self.endpoints = {name: SenderAddress(source, addresses.get(name)) for name in readers}
        self._store = store
        self._deltas = DeltaEncoder() if transport.sends_deltas else None  # empty, so the first refit is whole
        self._links: dict[str, SharedLink | NetworkLink | FolderLink] = {}
        self._unread: deque[tuple[Bucket, Sequence[str]]] = deque()
        self._failure: RunError | None = None
        self._opening = threading.Thread(target=self._open_links, daemon=True)
        self._opening.start()

    def _open_links(self) -> None:
        """Waits until each of its engine workers has connected."""
        for name in self.endpoints:
            with self._noting_failure(name):
                if isinstance(self._store, StoreAddress):
                    self._links[name] = NetworkLink(self._store, name, sending=True, device=self._buffer.device)
                elif self._store:
                    self._links[name] = FolderLink(self._store, name, self._listeners[name].accept())
                else:
                    self._links[name] = SharedLink(self._listeners[name].accept(), self._buffer.device)

    def close_links(self) -> None:
        """A refit in another thread then runs to its end without them."""
        self._failure = self._failure or RunError("the refit's links were closed.")
        links, self._links = self._links, {}
        # All at once, since NCCL's abort of one link may wait for the kernel of another.
        aborts = [threading.Thread(target=own.abort) for own in (*links.values(), *self._listeners.values())]
        for thread in aborts:
            thread.start()
        for thread in aborts:
            thread.join()

    def send(self, weight_set: WeightSet) -> SenderReport:
        """Every rank calls this. A rank that loses a worker raises only at the end, as the others need its pieces."""
        self._opening.join()
        assembler, encoder = self._sets[weight_set]
        encoder.find_scales()
        delta_bytes = full_bytes = 0
        for round_ in assembler.rounds:
            while (bucket := round_.bucket) and any(bucket.overlaps(earlier) for earlier, _ in self._unread):
                self._wait_for_oldest()
            assembler.assemble(round_, encoder.part)
            if bucket and self._deltas:
                message = self._deltas.message((weight_set, bucket.round), self._buffer[bucket.slot])
                self._send_delta(message, round_.readers)
                delta_bytes += len(message) * len(round_.readers)
                full_bytes += len(self._buffer[bucket.slot]) * len(round_.readers)
            elif bucket:
                self._offer(bucket, round_.readers)
        checksums = assembler.checksums(encoder.part)
        while self._unread and self._store:  # no transfer may run beside training; shared memory is simply read later
            self._wait_for_oldest()
        if self._failure:
            raise self._failure
        return SenderReport(checksums, delta_bytes, full_bytes)

    def _offer(self, bucket: Bucket, readers: Sequence[str]) -> None:
        self._unread.append((bucket, readers))
        for name in readers:
            with self._noting_failure(name):
                if isinstance(link := self._links.get(name), SharedLink | NetworkLink):
                    link.start(self._buffer[bucket.slot])

    def _wait_for_oldest(self) -> None:
        for name in self._unread.popleft()[1]:
            with self._noting_failure(name):
                if isinstance(link := self._links.get(name), SharedLink | NetworkLink):
                    link.wait()

    def _send_delta(self, message: Tensor, readers: Sequence[str]) -> None:
        for name in readers:
            with self._noting_failure(name):
                if isinstance(link := self._links.get(name), NetworkLink | FolderLink):
                    link.send(message)

    @contextmanager
    def _noting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except (RunError, OSError, RuntimeError) as error:  # torch's, if NCCL or Gloo lose their peer
            self._failure = self._failure or RunError(f"the refit of {name} broke off: {error}")
            if link := self._links.pop(name, None):
                link.abort()
