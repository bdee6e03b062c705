"""From a sender to an engine worker: CUDA IPC or shared memory when they are colocated, NCCL or Gloo otherwise."""

import ctypes
import mmap
import os
import socket
import weakref
from collections import deque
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
from nemo_rl.refit.shared_folder import SharedFolder
from nemo_rl.refit.signals import SignalAddress, Signals

_DEVICE_ARGUMENT = 6  # rebuild_cuda_tensor's device: the same GPU has another index in another process


def device_identity(device: torch.device) -> str:
    """Ranks that share a GPU are told apart as NCCL tells them apart."""
    if device.type == "cpu":
        return socket.gethostname()
    return f"GPU {torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID', '')}".strip()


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


@dataclass(frozen=True)
class SenderAddress:
    """How an engine worker reaches its sender."""

    source: SharedBuffer | StoreAddress | SharedFolder
    signals: SignalAddress | None


def _anonymous_file() -> int:
    """conda-forge's Python has no wrapper of this call. A file in /dev/shm may not fit in a container."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"refit", 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    os.set_inheritable(descriptor, False)
    return descriptor


class SharedLink:
    """A sender and a colocated worker, which take turns with each bucket in a shared buffer."""

    def __init__(self, signals: Signals, device: torch.device) -> None:
        self._signals, self._device = signals, device

    def start(self, bucket: Tensor) -> None:
        """Gives the bucket to the other end, once this end's kernels are done with it."""
        synchronize(self._device)
        self._signals.give()

    def wait(self) -> None:
        self._signals.wait()

    def abort(self) -> None:
        self._signals.abort()


class NetworkLink:
    """A communicator between a sender and one engine worker, apart from either side's process groups."""

    def __init__(self, address: StoreAddress, name: str, sending: bool, device: torch.device) -> None:
        self._device = device
        self._started: deque[dist.Work] = deque()
        store = dist.PrefixStore(f"refit/{address.connection}/{name}", address.connect())
        backend: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        # An NCCL error then raises where the link is waited for. torch's watchdog would end the process.
        with overriding(os.environ, "TORCH_NCCL_BLOCKING_WAIT", "1"):
            self._group = backend(store, 0 if sending else 1, 2, timedelta(seconds=address.timeout_s))
        # NCCL makes its communicator in the first call. Until then, `abort` could not end a wait for a dead peer.
        self._group.broadcast(torch.zeros(1, dtype=torch.uint8, device=device), 0).wait()

    def start(self, bucket: Tensor) -> None:
        """Both ends call this. On a GPU, the transfer follows the kernels that are already in the current stream."""
        self._started.append(self._group.broadcast(bucket, 0))

    def wait(self) -> None:
        """Waits for the oldest transfer."""
        self._started.popleft().wait()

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
