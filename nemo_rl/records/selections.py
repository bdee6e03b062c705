"""The stored form of the keys that sparse attention's indexers selected for a token.

For each layer with an indexer, there is one bit for each position up to the token's own, filled up to whole bytes. The
lowest bit comes first. Up to 32,768 positions, that is smaller than a list of 2,048 indices of 16 bits.
"""

import numpy as np
from numpy.typing import NDArray

from nemo_rl.errors import RunError
from nemo_rl.records.replay import Selections

Bits = NDArray[np.uint8]
# Indexer replay's statistics, summed over layers: the keys that the trainer would not have selected, and all keys.
REPLAYED_KEYS = ("reselected_keys", "replayed_keys")
_CHECKED_AT_ONCE = 256  # tokens


def packed(bits: Bits, first: int, top_k: int) -> Selections:
    """Validates and stores an engine's [tokens, layers, bytes], whose first token is at position `first`.

    The bytes fill whole words of 64 bits. Those of a token before position `top_k`, which has no choice, are not read.
    """
    selections = np.full(len(bits), b"", object)
    for start in range(max(0, top_k - first), len(bits), _CHECKED_AT_ONCE):
        _validate(bits[start : start + _CHECKED_AT_ONCE], first + start, top_k)
    for token in range(max(0, top_k - first), len(bits)):
        selections[token] = bits[token, :, : _bytes_at(first + token)].tobytes()
    return selections


def bits_of_layer(selections: Selections, positions: NDArray[np.int32], column: int) -> Bits:
    """Returns [tokens, bytes] for the `column`th layer that has an indexer. A token without a selection has zeros."""
    sizes = list(map(_bytes_at, positions.tolist()))
    width = max(sizes)
    assert not any(len(row) % size for row, size in zip(selections, sizes, strict=True)), "a selection has moved"
    parts = (row[column * size : (column + 1) * size] for row, size in zip(selections, sizes, strict=True))
    return np.frombuffer(b"".join(part.ljust(width, b"\0") for part in parts), np.uint8).reshape(-1, width)


def _bytes_at(position: int) -> int:
    return position // 8 + 1


def _validate(bits: Bits, first: int, top_k: int) -> None:
    """A key that is listed twice sets one bit, so the count also shows that the keys are distinct."""
    words, past = bits.view(np.uint64), first // 64  # the words before `past` hold only earlier keys
    is_later = np.arange(64 * past, 64 * words.shape[2]) > np.arange(first, first + len(bits))[:, None]
    masks = np.packbits(is_later, 1, bitorder="little").view(np.uint64)
    later = np.asarray((words[..., past:] & masks[:, None]).any(2))
    counts = np.bitwise_count(words).sum(2, dtype=np.int32)
    if len(wrong := np.argwhere(later | (counts != top_k))):
        token, column = wrong[0]
        fault = "a key after the token" if later[token, column] else f"{counts[token, column]} distinct keys"
        raise RunError(
            f"The engine's selections were not captured correctly. At position {first + token}, indexer {column} has "
            f"{fault}, and should have {top_k} keys up to the token.\n  Turn off policy.indexer_replay.enabled."
        )
