"""A delta refit's encoding: the 16-bit words of a bucket that differ from the last refit's.

Words are compared as integers, so NaN and -0 survive. Both ends keep the last refit's words in host memory, since an
engine's own parameters are fused, transposed or quantised. A bucket is encoded in chunks, to bound temporary tensors:

    message   each chunk's length as an int32, then the chunks
    chunk     all of its words; or, if that is shorter, the number of changes in each block, then each change's offset
              in its block, then the new words
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from nemo_rl.errors import RunError

BLOCK = 1 << 14  # words, so that an offset and a count each fit a word
CHUNK_BYTES = 1 << 24


def encode(previous: Tensor, current: Tensor) -> Tensor:
    changed = (previous != current).nonzero().flatten()
    blocks = -(-len(current) // BLOCK)
    if blocks + 2 * len(changed) >= len(current):
        return current
    counts = torch.bincount(changed // BLOCK, minlength=blocks)
    return torch.cat([counts.short(), (changed % BLOCK).short(), current[changed]])


def apply(words: Tensor, delta: Tensor) -> None:
    """Refuses only a delta that cannot be read. The refit's checksums find wrong values."""
    if len(delta) == len(words):
        words.copy_(delta)
        return
    blocks = -(-len(words) // BLOCK)
    counts, changes = delta[:blocks].long(), delta[blocks:]
    _require(len(counts) == blocks and counts.min() >= 0 and 2 * counts.sum() == len(changes))
    offsets, values = changes.view(2, len(changes) // 2)
    positions = torch.repeat_interleave(counts) * BLOCK + offsets
    _require(((offsets >= 0) & (positions < len(words))).all())
    words[positions] = values


class DeltaEncoder:
    """A sender's end. Workers that keep the same shards get the same buckets, so they share the previous words."""

    def __init__(self) -> None:
        self._previous: dict[tuple[Hashable, int], Tensor] = {}

    def message(self, key: Hashable, bucket: Tensor) -> Tensor:
        """`key` names this bucket in every refit."""
        chunks = [self._chunk((key, index), words) for index, words in enumerate(_chunks(bucket))]
        lengths = torch.tensor(list(map(len, chunks)), dtype=torch.int32, device=bucket.device)
        return torch.cat([lengths.view(torch.int16), *chunks]).view(torch.uint8)

    def _chunk(self, key: tuple[Hashable, int], current: Tensor) -> Tensor:
        if (previous := self._previous.get(key)) is None:
            self._previous[key] = current.to("cpu", copy=True)
            return current
        delta = encode(previous.to(current.device), current)
        previous.copy_(current)
        return delta


class DeltaDecoder:
    """An engine worker's end. It rebuilds the whole bucket, which is then verified and loaded as in a full refit."""

    def __init__(self) -> None:
        self._previous: dict[tuple[Hashable, int], Tensor] = {}

    def fill(self, key: Hashable, bucket: Tensor, message: Tensor) -> None:
        targets = _chunks(bucket)
        header = 4 * len(targets)
        _require(len(message) >= header and len(message) % 2 == 0)
        message = message.cpu()
        lengths, chunks = message[:header].view(torch.int32).tolist(), message[header:].view(torch.int16)
        _require(min(lengths) >= 0 and sum(lengths) == len(chunks))
        for index, (target, delta) in enumerate(zip(targets, chunks.split(lengths), strict=True)):
            if (key, index) not in self._previous:
                _require(len(delta) == len(target))
                self._previous[key, index] = torch.empty_like(delta)
            apply(self._previous[key, index], delta)
            target.copy_(self._previous[key, index])


def _chunks(bucket: Tensor) -> tuple[Tensor, ...]:
    return tuple(bucket.view(torch.int16).split(CHUNK_BYTES // 2))


def _require(condition: bool | Tensor) -> None:
    if not condition:
        raise RunError("a refit's delta is damaged, or belongs to other weights, so its rollouts would be wrong.")
