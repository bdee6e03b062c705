"""A rank's LRU cache of adapters: the latest on the device, the next on the host, and the rest on disk."""

import contextlib
import uuid
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from nemo_rl.checkpointing.checkpoint import DamagedCheckpoint


@dataclass(frozen=True)
class StoreCapacity:
    """Numbers of adapters."""

    on_device: int
    on_host: int
    folder: Path  # holds the others


@dataclass(frozen=True)
class _IdleFile:
    path: Path
    shape: tuple[int, ...]
    checksum: int


class AdapterStore:
    """Holds float32 tensors. When the disk refuses one, it stays on the host, and `put` raises OSError."""

    def __init__(self, capacity: StoreCapacity, device: torch.device) -> None:
        self._capacity, self._device = capacity, device
        self._on_device: dict[str, Tensor] = {}  # here and below, the least recently used comes first
        self._on_host: dict[str, Tensor] = {}
        self._on_disk: dict[str, _IdleFile] = {}

    def __getitem__(self, name: str) -> Tensor:
        """Returns an adapter that has just been fetched or put."""
        return self._on_device[name]

    def fetch(self, name: str) -> None:
        if name in self._on_device:
            self._on_device[name] = self._on_device.pop(name).to(self._device)
            return
        values = self._on_host[name] if name in self._on_host else self._read(self._on_disk[name])
        with contextlib.suppress(OSError):  # the fetch succeeded, and the evicted adapter stays on the host
            self.put(name, values)

    def put(self, name: str, values: Tensor) -> None:
        self.drop(name)
        for oldest in list(self._on_device)[: max(0, len(self._on_device) + 1 - self._capacity.on_device)]:
            self._on_host[oldest] = self._on_device.pop(oldest).cpu()
        self._on_device[name] = values.to(self._device)
        for oldest in list(self._on_host)[: max(0, len(self._on_host) - self._capacity.on_host)]:
            self._on_disk[oldest] = self._write(self._on_host[oldest])
            del self._on_host[oldest]

    def drop(self, name: str) -> None:
        self._on_device.pop(name, None)
        self._on_host.pop(name, None)
        if idle := self._on_disk.pop(name, None):
            idle.path.unlink(missing_ok=True)

    def move_to_host(self) -> None:
        """Frees the device. Each adapter comes back when it is next fetched."""
        self._on_device = {name: values.cpu() for name, values in self._on_device.items()}

    def _write(self, values: Tensor) -> _IdleFile:
        path, array = self._capacity.folder / f"{uuid.uuid4().hex}.idle", values.numpy()
        try:
            with path.open("wb") as file:
                file.write(array.reshape(-1).data)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        return _IdleFile(path, array.shape, xxhash.xxh3_64_intdigest(array.reshape(-1).data))

    def _read(self, idle: _IdleFile) -> Tensor:
        array = np.fromfile(idle.path, np.float32)
        if xxhash.xxh3_64_intdigest(array.data) != idle.checksum:
            raise DamagedCheckpoint(f"{idle.path} has changed since an idle adapter was put there")
        return torch.from_numpy(array).view(idle.shape)
