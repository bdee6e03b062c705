"""The attention mask, at one bit a (query, key) pair, for sequence packing, shared prefixes and sparse attention."""

from dataclasses import dataclass, field
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels import backend

TILE = 64  # keys in a word, and in a kernel's tile


@dataclass(frozen=True)
class Tiles:
    """The block-sparse form of a mask: each block along one axis lists its non-empty blocks along the other."""

    counts: Tensor  # [blocks]
    indices: Tensor  # [blocks, other blocks]; the first `counts` of a row are valid

    @classmethod
    def of(cls, occupied: Tensor) -> "Tiles":
        flags = occupied.contiguous().view(torch.uint8)
        return cls(flags.sum(1, dtype=torch.int32), flags.argsort(dim=1, descending=True, stable=True).int())


@dataclass(eq=False)
class KeyMask:
    words: Tensor  # [key tiles, tokens], int64
    keys: int
    _tiles: dict[tuple[int, bool], Tiles] = field(default_factory=dict)

    @classmethod
    def from_spans(cls, spans: Tensor, keys: int) -> "KeyMask":
        """`spans` is [tokens, 2 * ranges]: the starts and stops of ranges of keys that do not overlap."""
        if backend.is_fused("mask", spans.device):
            from nemo_rl.kernels.key_mask_triton import pack_spans

            return cls(pack_spans(spans, keys), keys)
        tile_starts = torch.arange(0, keys, TILE, device=spans.device)[:, None]

        def below(column: int) -> Tensor:
            count = (spans[:, column] - tile_starts).clamp(0, TILE)
            return torch.where(count == TILE, -1, (1 << count.clamp(max=TILE - 1)) - 1)

        return cls(reduce(torch.bitwise_xor, map(below, range(spans.shape[1]))), keys)

    @classmethod
    def from_indices(cls, indices: Tensor, keys: int) -> "KeyMask":
        """`indices` is [tokens, slots], with -1 in the slots that are empty."""
        if not backend.is_fused("mask", indices.device):
            return cls(pack_bits(mark_keys(indices, keys)).contiguous(), keys)

        from nemo_rl.kernels.key_mask_triton import pack_indices

        return cls(pack_indices(indices, keys), keys)

    def dense(self) -> Tensor:
        """The mask as [tokens, keys] of bool."""
        return unpack_bits(self.words.T.flatten().view(torch.uint8).view(-1, len(self.words) * 8))[:, : self.keys]

    def tiles(self, row_block: int, by_key: bool = False) -> Tiles:
        if (row_block, by_key) not in self._tiles:
            padding = -self.words.shape[1] % row_block
            words = F.pad(self.words != 0, (0, padding)) if padding else self.words
            occupied = words.view(len(words), -1, row_block).any(2)  # [key tiles, row blocks]
            self._tiles[row_block, by_key] = Tiles.of(occupied if by_key else occupied.T)
        return self._tiles[row_block, by_key]


@dataclass(eq=False)
class SpanMask:
    """A mask that stays as `KeyMask.from_spans` takes it. The kernel computes each word as it goes."""

    spans: Tensor
    keys: int
    _tiles: dict[tuple[int, bool], Tiles] = field(default_factory=dict)

    def dense(self) -> Tensor:
        return KeyMask.from_spans(self.spans, self.keys).dense()

    def tiles(self, row_block: int, by_key: bool = False) -> Tiles:
        """Each range adds 1 at its first tile and takes 1 away after its last, so a running sum finds the tiles."""
        if (row_block, by_key) not in self._tiles:
            starts, stops = self.spans[:, ::2], self.spans[:, 1::2]
            blocks, width = -(-len(starts) // row_block), -(-self.keys // TILE) + 1
            first = torch.arange(len(starts), device=starts.device)[:, None] // row_block * width
            steps, is_range = starts.new_zeros(blocks * width), (stops > starts).to(starts.dtype).flatten()
            steps.index_add_(0, (first + starts // TILE).flatten(), is_range)
            steps.index_add_(0, (first + (stops + TILE - 1) // TILE).flatten(), -is_range)
            occupied = steps.view(blocks, width).cumsum_(1)[:, :-1] > 0
            self._tiles[row_block, by_key] = Tiles.of(occupied.T if by_key else occupied)
        return self._tiles[row_block, by_key]


Mask = KeyMask | SpanMask


def mark_keys(indices: Tensor, keys: int) -> Tensor:
    """Turns key indices into a mask of [tokens, keys]."""
    return indices.new_zeros(len(indices), 1 + keys, dtype=torch.bool).scatter_(1, indices.long() + 1, True)[:, 1:]


def pack_bits(visible: Tensor) -> Tensor:
    """Packs [tokens, keys] of bool into the words of a `KeyMask`."""
    bits = F.pad(visible, (0, -visible.shape[1] % TILE)).unflatten(1, (-1, 8))
    return (bits * _bit_values(visible.device)).sum(2, dtype=torch.uint8).view(torch.int64).T


def unpack_bits(octets: Tensor) -> Tensor:
    """Turns [tokens, bytes] of uint8 into [tokens, keys] of bool."""
    return (octets[..., None] & _bit_values(octets.device)).bool().flatten(1)


def _bit_values(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)
