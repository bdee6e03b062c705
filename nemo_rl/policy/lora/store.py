"""Where a rank keeps its adapters: the latest on the device, the next on the host, and the rest on disk."""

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
    """For so many adapters."""

    on_device: int
    on_host: int
    folder: Path  # for the others


@dataclass(frozen=True)
class _Filed:
    path: Path
    shape: tuple[int, ...]
    checksum: int


class AdapterStore:
    """Of float32 tensors. When the disk refuses one, it stays on the host, and `put` raises OSError."""

    def __init__(self, room: StoreCapacity, device: torch.device) -> None:
        self._room, self._device = room, device
        self._near: dict[str, Tensor] = {}  # here and below, the least recently used comes first
        self._on_host: dict[str, Tensor] = {}
        self._on_disk: dict[str, _Filed] = {}

    def __getitem__(self, name: str) -> Tensor:
        """One that has just been fetched, or put."""
        return self._near[name]

    def fetch(self, name: str) -> None:
        if name in self._near:
            self._near[name] = self._near.pop(name).to(self._device)
            return
        values = self._on_host[name] if name in self._on_host else self._read(self._on_disk[name])
        with contextlib.suppress(OSError):  # it is here, and the one that makes room waits on the host instead
            self.put(name, values)

    def put(self, name: str, values: Tensor) -> None:
        self.drop(name)
        for oldest in list(self._near)[: max(0, len(self._near) + 1 - self._room.on_device)]:
            self._on_host[oldest] = self._near.pop(oldest).cpu()
        self._near[name] = values.to(self._device)
        for oldest in list(self._on_host)[: max(0, len(self._on_host) - self._room.on_host)]:
            self._on_disk[oldest] = self._write(self._on_host[oldest])
            del self._on_host[oldest]

    def drop(self, name: str) -> None:
        self._near.pop(name, None)
        self._on_host.pop(name, None)
        if filed := self._on_disk.pop(name, None):
            filed.path.unlink(missing_ok=True)

    def vacate(self) -> None:
        """Frees the device. Each comes back as it is fetched."""
        self._near = {name: values.cpu() for name, values in self._near.items()}

    def _write(self, values: Tensor) -> _Filed:
        path, array = self._room.folder / f"{uuid.uuid4().hex}.idle", values.numpy()
        try:
            with path.open("wb") as file:
                file.write(array.reshape(-1).data)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        return _Filed(path, array.shape, xxhash.xxh3_64_intdigest(array.reshape(-1).data))

    def _read(self, filed: _Filed) -> Tensor:
        array = np.fromfile(filed.path, np.float32)
        if xxhash.xxh3_64_intdigest(array.data) != filed.checksum:
            raise DamagedCheckpoint(f"{filed.path} has changed since an idle adapter was put there")
        return torch.from_numpy(array).view(filed.shape)
