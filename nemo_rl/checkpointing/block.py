"""A block is a slice of one tensor, stored as `torch.save` writes it. Neither writing nor reading copies it."""

import math
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple, cast

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.serialization import config as serialization

from nemo_rl.checkpointing.checkpoint import DamagedCheckpoint

_VALUES = b"archive/data/0"  # the member of torch's zip archive that holds the values, uncompressed


class Block(NamedTuple):
    """The stored format of a line of index.jsonl: a JSON array of these fields, in this order."""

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
    """Appends a block to the file, and returns the block's checksum."""
    # torch.save writes a view's whole storage. DLPack gives the same memory a storage of just this size.
    compact = torch.from_dlpack(values.detach().cpu().contiguous())
    target = _HashingWriter(file)
    # The zip's own checksum is slow, and torch.load never checks it.
    with serialization.patch("save.compute_crc32", False):  # type: ignore[attr-defined]
        torch.save(compact, cast(IO[bytes], target))
    if target.error:
        raise target.error
    return target.hash.hexdigest()


class BlockReader:
    def __init__(self, folder: Path) -> None:
        self._folder, self._buffer = folder, np.empty(0, np.uint8)

    def values(self, block: Block) -> Tensor:
        """The result is valid until the next call. Nothing is unpickled, since the index has the type and shape."""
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


class _HashingWriter:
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
