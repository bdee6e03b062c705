"""Offloading tensors to the host, and reloading them. Their views stay valid, as the storage objects remain.

A GPU's tensors go to pinned memory. A thread copies them on a separate stream, while the GPU computes.
"""

import mmap
import weakref
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor, UntypedStorage

from nemo_rl.errors import RunError

_CHUNK_BYTES = 128 << 20
_COPIER = ThreadPoolExecutor(1)  # one for all, so that what is asked for first arrives first


class Offloader:
    def __init__(self, tensors: Iterable[Tensor], discards: bool = False, constant: bool = False) -> None:
        """With `discards`, the tensors come back with no values. `constant` ones are copied only once."""
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self._storages = list(storages.values())
        self._sizes = [storage.nbytes() for storage in self._storages]
        self._discards, self._constant = discards, constant
        self._on_gpu = any(storage.device.type == "cuda" for storage in self._storages)
        self._copies: tuple[Tensor, ...] = ()  # on the host, of the first storages
        self._copied = self._offloaded = 0  # how many copies are up to date, and how many storages are empty
        self._pending: list[Future[None]] = []

    @property
    def is_offloaded(self) -> bool:
        return self._offloaded > 0

    def start_copy(self, share: float = 1) -> None:
        """Starts the copy for a later `offload`. Until then the tensors may be read, but not changed."""
        count = self._count(share)
        if self._discards or self._copied >= count:
            return
        assert not self._offloaded, "a share cannot grow while it is offloaded"
        if len(self._copies) < count:
            self._copies = host_buffer(sum(self._sizes[:count]), self._on_gpu).split(self._sizes[:count])
        self._send(self._copies[:count], list(map(_bytes_of, self._storages[:count])))
        self._copied = count

    def offload(self, share: float = 1) -> None:
        """Frees at least that share of the bytes on the device."""
        self.start_copy(share)
        self._wait()
        self._offloaded = max(self._offloaded, self._count(share))
        for storage in self._storages[: self._offloaded]:
            storage.resize_(0)

    def start_reload(self) -> None:
        """Starts the copy for a later `reload`. Until then the tensors must not be used."""
        for index, storage in enumerate(self._storages[: self._offloaded]):
            storage.resize_(self._sizes[index])
            if not self._discards:  # the next is allocated while this one is copied
                self._send([_bytes_of(storage)], [self._copies[index]])
        self._offloaded, self._copied = 0, self._copied * self._constant

    def reload(self) -> None:
        self.start_reload()
        self._wait()

    def _count(self, share: float) -> int:
        return bisect_left([0, *accumulate(self._sizes)], share * sum(self._sizes))

    def _send(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        ready = torch.cuda.current_stream().record_event() if self._on_gpu else None
        self._pending.append(_COPIER.submit(_copy, targets, sources, ready))

    def _wait(self) -> None:
        while self._pending:
            self._pending.pop().result()


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor], ready: torch.cuda.Event | None) -> None:
    """Copies in chunks: a GPU serves copies in order, so a pass's inputs would wait behind all that is queued."""
    if ready:
        ready.synchronize()
    with torch.cuda.stream(_copy_stream()) if ready else nullcontext():
        for target, source in zip(targets, sources, strict=True):
            for chunk, values in zip(target.split(_CHUNK_BYTES), source.split(_CHUNK_BYTES), strict=True):
                chunk.copy_(values)


@cache
def _copy_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def host_buffer(size: int, pinned: bool) -> Tensor:
    """A host buffer of exactly `size` bytes. torch's pinned memory would round that up to a power of two."""
    buffer = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)  # whole pages of its own
    if pinned:
        buffer.zero_()  # on every core, where pinning would find the pages one by one
        runtime = torch.cuda.cudart()
        if runtime.cudaHostRegister(buffer.data_ptr(), size, 0) != runtime.cudaError.success:
            raise RunError(f"{size / 2**30:.1f} GiB of host memory could not be pinned. Is that much free?")
        release = weakref.finalize(buffer.untyped_storage(), runtime.cudaHostUnregister, buffer.data_ptr())
        release.atexit = False
    return buffer
