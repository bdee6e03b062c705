"""From a sender to an engine worker: CUDA IPC or shared memory when they are colocated, NCCL or Gloo otherwise."""

import ctypes
import mmap
import os
import socket
import weakref
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from nemo_rl.distributed.allocator import shareable_allocations
from nemo_rl.distributed.overrides import overriding
from nemo_rl.distributed.process_group import StoreAddress
from nemo_rl.refit.plan import ALIGNMENT, Bucket, BucketEntry

_DEVICE_ARGUMENT = 6  # rebuild_cuda_tensor's device: the same GPU has another index in another process


def device_identity(device: torch.device) -> str:
    """Ranks that share a GPU are told apart as NCCL tells them apart."""
    if device.type == "cpu":
        return socket.gethostname()
    return f"GPU {torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID', '')}".strip()


def view(buffer: Tensor, entry: BucketEntry) -> Tensor:
    return buffer[entry.offset : entry.end].view(getattr(torch, entry.dtype)).view(entry.shape)


def buffer_bytes(buckets: list[Bucket]) -> int:
    return max((end for bucket in buckets for _, end in contiguous_ranges(bucket)), default=1)


def synchronize(device: torch.device) -> None:
    """Waits for the current stream only, since another may be offloading the policy meanwhile."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@dataclass(frozen=True)
class SharedBuffer:
    """A handle by which another process on the same device opens a sender's buffer: CUDA IPC, or an anonymous file."""

    cuda_handle: tuple[Any, ...] | None = None
    file: str | None = None

    @staticmethod
    def create(size: int, device: torch.device) -> tuple[Tensor, "SharedBuffer"]:
        if device.type == "cuda":
            with shareable_allocations():
                buffer = torch.empty(size, dtype=torch.uint8, device=device)
            return buffer, SharedBuffer(cuda_handle=reduce_tensor(buffer)[1])
        descriptor = _anonymous_file()
        os.ftruncate(descriptor, size)
        shared = SharedBuffer(file=f"/proc/{os.getpid()}/fd/{descriptor}")
        weakref.finalize(buffer := shared.open(device), os.close, descriptor)
        return buffer, shared

    def open(self, device: torch.device) -> Tensor:
        if self.cuda_handle:
            arguments = list(self.cuda_handle)
            arguments[_DEVICE_ARGUMENT] = device.index
            return rebuild_cuda_tensor(*arguments)
        with Path(str(self.file)).open("r+b") as file:
            return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)


def _anonymous_file() -> int:
    """conda-forge's Python has no wrapper of this call. A file in /dev/shm may not fit in a container."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"refit", 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    os.set_inheritable(descriptor, False)
    return descriptor


class Link:
    """A communicator between a sender and one engine worker, apart from either side's process groups."""

    def __init__(self, address: StoreAddress, name: str, sending: bool, device: torch.device) -> None:
        self._device = device
        store = dist.PrefixStore(f"refit/{address.connection}/{name}", address.connect())
        backend: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        # An NCCL error then raises where the link is waited for. torch's watchdog would end the process.
        with overriding(os.environ, "TORCH_NCCL_BLOCKING_WAIT", "1"):
            self._group = backend(store, 0 if sending else 1, 2, timedelta(seconds=address.timeout_s))

    def transfer(self, buffer: Tensor, bucket: Bucket) -> None:
        """Both ends call this, with the same bucket."""
        for work in [self._group.broadcast(buffer[start:end], 0) for start, end in contiguous_ranges(bucket)]:
            work.wait()

    def send(self, message: Tensor) -> None:
        """Sends bytes whose number the other end, which calls `receive`, does not know."""
        for tensor in (torch.tensor([len(message)], device=self._device), message):
            self._group.broadcast(tensor, 0).wait()

    def receive(self) -> Tensor:
        size = torch.zeros(1, dtype=torch.int64, device=self._device)
        self._group.broadcast(size, 0).wait()
        message = torch.empty(int(size), dtype=torch.uint8, device=self._device)
        self._group.broadcast(message, 0).wait()
        return message

    def abort(self) -> None:
        """Ends a transfer in another thread. NCCL would wait for a dead peer, and keep the GPU busy meanwhile."""
        self._group.abort()


def contiguous_ranges(bucket: Bucket) -> list[tuple[int, int]]:
    """Each ends on a whole 16-bit word, which is what a delta compares."""
    runs: list[tuple[int, int]] = []
    for entry in bucket:
        goes_on = runs and 0 <= entry.offset - runs[-1][1] < ALIGNMENT
        runs.append((runs.pop()[0] if goes_on else entry.offset, entry.end + entry.end % 2))
    return runs
