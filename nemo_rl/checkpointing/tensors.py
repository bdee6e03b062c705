"""A checkpoint's tensors, in Megatron's distributed format (`torch_dist`): blocks of tensors, in a file for each rank.

Megatron and torch find the blocks through `.metadata`, a pickle that can run code. We write it for them and never
read it: `index.jsonl` says the same, with a checksum for each block. So ranks need no collective to write or read.
"""

import io
import json
import math
import os
import pickle
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from nemo_rl.checkpointing.checkpoint import DamagedCheckpoint

BLOCK_BYTES = 8 << 20
_COMMON_STATE = "common_state/shard_0_1"  # where Megatron looks for what is not a tensor


@dataclass(frozen=True, eq=False)
class Piece:
    """A box of the tensor `key`, whose whole has `shape`."""

    key: str
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    data: Tensor


@dataclass(frozen=True)
class Block:
    key: str
    shape: list[int]
    dtype: str
    offsets: list[int]
    sizes: list[int]
    file: str
    start: int
    length: int
    checksum: str


def write_pieces(folder: Path, rank: int, pieces: Iterable[Piece]) -> list[Block]:
    blocks = []
    with (folder / f"__{rank}_0.distcp").open("wb") as file:
        for piece in (part for whole in pieces for part in _in_blocks(whole)):
            blob = _serialised(piece.data.to("cpu", copy=True))  # a view would bring its whole buffer along
            box = list(piece.shape), str(piece.data.dtype).removeprefix("torch."), [*piece.offsets], [*piece.data.shape]
            blocks.append(Block(piece.key, *box, Path(file.name).name, file.tell(), len(blob), _checksum(blob)))
            file.write(blob)
        file.flush()
        os.fsync(file.fileno())
    return blocks


def write_index(folder: Path, blocks: list[Block]) -> None:
    """Once every rank has written its file."""
    from torch.distributed.checkpoint import metadata as dcp  # it takes seconds, and only a run that saves needs it
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    covered: dict[str, int] = {}
    for block in blocks:
        covered[block.key] = covered.get(block.key, 0) + math.prod(block.sizes)
    assert all(covered[block.key] == math.prod(block.shape) for block in blocks), "the ranks' pieces do not tile"
    lines = [len(blocks), *(list(vars(block).values()) for block in blocks)]
    (folder / "index.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    common = _serialised([{}])
    (folder / "common.distcp").write_bytes(common)
    described: dict[str, dcp.STORAGE_TYPES] = {_COMMON_STATE: dcp.BytesStorageMetadata()}
    places = {dcp.MetadataIndex(_COMMON_STATE): _StorageInfo("common.distcp", 0, len(common))}
    for block in blocks:
        whole = dcp.TensorStorageMetadata(
            dcp.TensorProperties(getattr(torch, block.dtype)), torch.Size(block.shape), []
        )
        chunks = getattr(described.setdefault(block.key, whole), "chunks")  # noqa: B009
        places[dcp.MetadataIndex(block.key, block.offsets)] = _StorageInfo(block.file, block.start, block.length)
        chunks.append(dcp.ChunkStorageMetadata(torch.Size(block.offsets), torch.Size(block.sizes)))
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(described, storage_data=places)))
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}))


class StoredTensors:
    def __init__(self, folder: Path, only: Container[str] | None = None) -> None:
        """Raises `DamagedCheckpoint` for what shows without reading the blocks. A rank keeps `only` its own keys."""
        self.folder = folder
        self.blocks: dict[str, list[Block]] = {}
        try:
            ends: dict[str, int] = {}
            with (folder / "index.jsonl").open("rb") as index:
                missing = int(index.readline())
                for block in (Block(*json.loads(line)) for line in index):
                    missing -= 1
                    ends[block.file] = max(ends.get(block.file, 0), block.start + block.length)
                    if only is None or block.key in only:
                        self.blocks.setdefault(block.key, []).append(block)
            if missing:
                raise DamagedCheckpoint(f"{index.name} is cut short")
            for name, end in ends.items():
                if Path(name).name != name or (folder / name).stat().st_size < end:
                    raise DamagedCheckpoint(f"{folder / name} is cut short")
        except (OSError, ValueError, TypeError) as error:
            raise DamagedCheckpoint(f"{folder} cannot be read ({error})") from None

    def read(self, key: str) -> Tensor:
        first = self._blocks_of(key)[0]
        whole = torch.empty(first.shape, dtype=getattr(torch, first.dtype))
        self.read_into(Piece(key, tuple(first.shape), (0,) * whole.dim(), whole))
        return whole

    def read_into(self, piece: Piece) -> None:
        """Reads only the blocks that overlap it, whatever layout wrote them."""
        filled = 0
        for block in self._blocks_of(piece.key):
            axes = zip(piece.offsets, piece.data.shape, block.offsets, block.sizes, strict=True)
            overlap = [(max(ours, theirs), min(ours + a, theirs + b)) for ours, a, theirs, b in axes]
            if all(start < stop for start, stop in overlap):
                target = piece.data[_box(overlap, piece.offsets)]
                target.copy_(self._load(block)[_box(overlap, block.offsets)])
                filled += target.numel()
        if filled != piece.data.numel():
            raise DamagedCheckpoint(f"{self.folder} lacks a part of {piece.key}")

    def _blocks_of(self, key: str) -> list[Block]:
        if key not in self.blocks:
            raise DamagedCheckpoint(f"{self.folder} lacks {key}")
        return self.blocks[key]

    def _load(self, block: Block) -> Tensor:
        with (self.folder / block.file).open("rb") as file:
            file.seek(block.start)
            blob = file.read(block.length)
        if _checksum(blob) != block.checksum:
            raise DamagedCheckpoint(f"{self.folder / block.file} has the wrong checksum for {block.key}")
        try:
            tensor: Tensor = torch.load(io.BytesIO(blob), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise DamagedCheckpoint(f"{self.folder / block.file} holds something other than tensors") from None
        return tensor


def _in_blocks(piece: Piece) -> Iterator[Piece]:
    rows = max(1, BLOCK_BYTES * len(piece.data) // piece.data.nbytes)
    for start in range(0, len(piece.data), rows):
        yield Piece(
            piece.key, piece.shape, (piece.offsets[0] + start, *piece.offsets[1:]), piece.data[start : start + rows]
        )


def _box(overlap: list[tuple[int, int]], origin: Iterable[int]) -> tuple[slice, ...]:
    return tuple(slice(start - offset, stop - offset) for (start, stop), offset in zip(overlap, origin, strict=True))


def _serialised(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _checksum(blob: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(blob)
