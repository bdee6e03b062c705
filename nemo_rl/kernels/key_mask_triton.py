"""Packs ranges of keys, or lists of keys, into the words of a `KeyMask`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.key_mask import TILE
from nemo_rl.kernels.tiles_triton import padded

_ROWS = 512


@triton.jit
def _below(Spans, inside, first, TILE: tl.constexpr):
    count = tl.maximum(tl.load(Spans, inside, 0).to(tl.int64) - first, 0)
    return tl.where(count < TILE, (1 << (count & (TILE - 1))) - 1, -1)


@triton.jit
def words_of_spans(Spans, tile, rows, num_rows, BOUNDS: tl.constexpr, TILE: tl.constexpr):
    """The words of some rows in one tile of keys, which is an int64."""
    Spans, inside, first = Spans + rows * BOUNDS, rows < num_rows, tile * TILE
    words = _below(Spans, inside, first, TILE)
    for bound in tl.static_range(1, BOUNDS):
        words ^= _below(Spans + bound, inside, first, TILE)
    return words


@triton.jit(do_not_specialize=["num_rows"])
def _set_ranges(Spans, Words, num_rows, BOUNDS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr):
    tile, rows = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    tl.store(Words + tile * num_rows + rows, words_of_spans(Spans, tile, rows, num_rows, BOUNDS, TILE), rows < num_rows)


def pack_spans(spans: Tensor, keys: int) -> Tensor:
    words = spans.new_empty(triton.cdiv(keys, TILE), len(spans), dtype=torch.int64)
    _set_ranges[len(words), triton.cdiv(len(spans), _ROWS)](spans.contiguous(), words, *spans.shape, _ROWS, TILE)
    return words


@triton.jit(do_not_specialize=["num_rows"])
def _set_bits(Indices, Words, num_rows, SLOTS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    row, slots = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    keys = tl.load(Indices + row * SLOTS + slots, slots < SLOTS, -1).to(tl.int64)
    tl.atomic_or(Words + keys // TILE * num_rows + row, 1 << (keys & (TILE - 1)), keys >= 0, sem="relaxed")


def pack_indices(indices: Tensor, keys: int) -> Tensor:
    rows, slots = indices.shape
    words = indices.new_zeros(triton.cdiv(keys, TILE), rows, dtype=torch.int64)
    _set_bits[rows,](indices.contiguous(), words, rows, slots, padded(slots), TILE)
    return words
