"""Packing the keys that an engine's indexer selected into bits, with operations that a CUDA graph can record."""

import torch
from torch import Tensor

WORD = 32  # bits


def write_bits(words: Tensor, keys: Tensor) -> None:
    """Overwrites `words`, [tokens, words] of int32, with a bit for each of `keys`, [tokens, slots] of int32.

    A key that is out of range sets no bit, and a repeated key carries over. Either leaves fewer bits than slots.
    """
    count = words.shape[1]
    is_inside = (keys >= 0) & (keys < WORD * count)
    elsewhere = torch.arange(keys.shape[1], device=keys.device) % count  # empty slots must not queue for one word
    words.zero_().scatter_add_(1, torch.where(is_inside, keys // WORD, elsewhere), is_inside.int() << keys % WORD)
