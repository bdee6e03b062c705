"""A checkpoint's tensors, in Megatron's distributed format (`torch_dist`): blocks of tensors, in a file for each rank.

An index lists the blocks, with a checksum for each. So ranks need no collective to write or read.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nemo_rl.checkpointing.block import Block, BlockReader, write_values
from nemo_rl.checkpointing.checkpoint import DamagedCheckpoint
from nemo_rl.checkpointing.index import RankFile, read_index, write_index

__all__ = ["DamagedCheckpoint", "Piece", "RankFile", "StoredTensors", "staged", "write_index", "write_pieces"]

BLOCK_BYTES = 64 << 20  # a reader holds one block. One of GLM-5's experts' matrices fits, in float32.
_ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class Piece:
    """A slice of the tensor `key` that starts at `offsets`. `shape` is the whole tensor's."""

    key: str
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    data: Tensor

    def in_blocks(self) -> Iterator["Piece"]:
        rows = max(1, BLOCK_BYTES * len(self.data) // self.data.nbytes)
        for start in range(0, len(self.data), rows):
            offsets = self.offsets[0] + start, *self.offsets[1:]
            yield Piece(self.key, self.shape, offsets, self.data[start : start + rows])

    def as_block(self, file: str, start: int, length: int, checksum: str) -> Block:
        dtype, sizes = str(self.data.dtype).removeprefix("torch."), list(self.data.shape)
        return Block(self.key, list(self.shape), dtype, list(self.offsets), sizes, file, start, length, checksum)


def staged(pieces: Iterable[Piece]) -> list[Piece]:
    """Copies pieces into one host array, for which numpy asks for huge pages: page faults are most of a copy's time."""
    pieces = list(pieces)
    sizes = [piece.data.nbytes + -piece.data.nbytes % _ALIGNMENT for piece in pieces]
    copies = []
    for piece, buffer in zip(pieces, torch.from_numpy(np.empty(sum(sizes), np.uint8)).split(sizes), strict=True):
        copy = buffer[: piece.data.nbytes].view(piece.data.dtype).view(piece.data.shape)
        copies.append(replace(piece, data=copy.copy_(piece.data)))
    return copies


def write_pieces(folder: Path, rank: int, pieces: Iterable[Piece]) -> list[RankFile]:
    """Writes a rank's file. Returns its description, or an empty list if the rank had no pieces."""
    blocks, name = [], f"__{rank}_0.distcp"
    with (folder / name).open("wb") as file:
        for piece in (part for whole in pieces for part in whole.in_blocks()):
            start, checksum = file.tell(), write_values(file, piece.data)
            blocks.append(piece.as_block(name, start, file.tell() - start, checksum))
        file.flush()
        os.fsync(file.fileno())
    return [RankFile.of(blocks)] if blocks else []


class StoredTensors:
    def __init__(self, folder: Path, only: Collection[str] | None = None) -> None:
        """Raises `DamagedCheckpoint` for damage that shows without reading a block. `only` is the keys to look up."""
        self.folder = folder
        self.blocks = read_index(folder, only)
        self._reader = BlockReader(folder)

    def read(self, key: str, region: tuple[slice, ...] = ()) -> Tensor:
        first = self._blocks_of(key)[0]
        spans = [
            range(size)[region[axis] if axis < len(region) else slice(None)] for axis, size in enumerate(first.shape)
        ]
        values = torch.empty(list(map(len, spans)), dtype=getattr(torch, first.dtype))
        self.read_into(Piece(key, tuple(first.shape), tuple(span.start for span in spans), values))
        return values

    def read_into(self, piece: Piece) -> None:
        """Fills the piece from the blocks that overlap it, whatever layout wrote them (resharding)."""
        filled = 0
        for block in self._blocks_of(piece.key):
            axes = zip(piece.offsets, piece.data.shape, block.offsets, block.sizes, strict=True)
            overlap = [(max(ours, theirs), min(ours + a, theirs + b)) for ours, a, theirs, b in axes]
            if all(start < stop for start, stop in overlap):
                target = piece.data[_slices(overlap, piece.offsets)]
                target.copy_(self._reader.values(block)[_slices(overlap, block.offsets)])
                filled += target.numel()
        if filled != piece.data.numel():
            raise DamagedCheckpoint(f"{self.folder} lacks a part of {piece.key}")

    def _blocks_of(self, key: str) -> list[Block]:
        if not (blocks := self.blocks.get(key)):
            raise DamagedCheckpoint(f"{self.folder} lacks {key}")
        return blocks


def _slices(overlap: list[tuple[int, int]], origin: Iterable[int]) -> tuple[slice, ...]:
    return tuple(slice(start - offset, stop - offset) for (start, stop), offset in zip(overlap, origin, strict=True))
