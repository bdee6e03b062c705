"""A block is a box of one tensor, stored as `torch.save` writes it. Neither writing nor reading copies its values."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import IO, BinaryIO, cast

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.serialization import config as serialization

from nemo_rl.checkpointing.checkpoint import DamagedCheckpoint

_VALUES = b"archive/data/0"  # the member of torch's zip archive that holds them, uncompressed


@dataclass(frozen=True)
class Block:
    """A line of the index has these fields, in this order."""

    key: str
    shape: list[int]  # of the whole tensor
    dtype: str
    offsets: list[int]
    sizes: list[int]
    file: str
    start: int
    length: int
    checksum: str


def write_values(file: BinaryIO, values: Tensor) -> str:
    """Returns the checksum of what it appended."""
    # torch.save writes a view's whole storage. DLPack gives the same memory a storage of just this size.
    alone, target = torch.from_dlpack(values.detach().cpu().contiguous()), _Hashing(file)
    # The zip's own checksum is slow, and torch.load never checks it.
    with serialization.patch("save.compute_crc32", False):  # type: ignore[attr-defined]
        torch.save(alone, cast(IO[bytes], target))
    if target.error:
        raise target.error
    return target.hash.hexdigest()


class BlockReader:
    def __init__(self, folder: Path) -> None:
        self._folder, self._buffer = folder, np.empty(0, np.uint8)

    def values(self, block: Block) -> Tensor:
        """They are valid until the next call. Nothing is unpickled: the index has their type and shape."""
        path = self._folder / block.file
        if path.parent != self._folder or not path.is_file() or path.stat().st_size < block.start + block.length:
            raise DamagedCheckpoint(f"{path} is missing or cut short")
        if len(self._buffer) < block.length:
            self._buffer = np.empty(block.length, np.uint8)
        blob = self._buffer[: block.length]
        with path.open("rb") as file:
            file.seek(block.start)
            file.readinto(blob.data)
        if xxhash.xxh3_64_hexdigest(blob.data) != block.checksum:
            raise DamagedCheckpoint(f"{path} has the wrong checksum for {block.key}")
        # A member's header ends with the length of its padding, its name, and that padding.
        header, name, _ = blob[:4096].tobytes().partition(_VALUES)
        start = len(header) + len(name) + int.from_bytes(header[-2:], "little")
        dtype = getattr(torch, block.dtype)
        end = start + math.prod(block.sizes) * dtype.itemsize
        if not name or end > block.length:
            raise DamagedCheckpoint(f"{path} holds something other than tensors")
        return torch.from_numpy(blob[start:end]).view(dtype).view(block.sizes)


class _Hashing:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.hash = file, xxhash.xxh3_64()
        self.error: OSError | None = None

    def write(self, data: memoryview) -> None:
        self.hash.update(data)
        try:
            self._file.write(data)
        except OSError as error:  # torch would report a full disk as an "unexpected pos"
            self.error = error

    def flush(self) -> None:
        pass
