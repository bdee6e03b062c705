"""A delta refit's encoding: the 16-bit words of a bucket that differ from the last refit's.

Words are compared as integers, so NaN and -0 survive. Both ends keep the last refit's words in host memory, since an
engine's own parameters are fused, transposed or quantised. A bucket is encoded in chunks, to bound temporary tensors:

    message   each chunk's length as an int32, then the chunks
    chunk     all of its words; or, if that is shorter, the number of changes in each block, then each change's offset
              in its block, then the new words
"""

from collections.abc import Hashable, Iterator, Mapping

import torch
from torch import Tensor

from nemo_rl.errors import RunError
from nemo_rl.refit.plan import Bucket
from nemo_rl.refit.transports import contiguous_ranges

BLOCK = 1 << 14  # words, so that an offset and a count each fit a word
CHUNK_BYTES = 1 << 24

Span = tuple[int, int]  # a chunk's bytes in the buffer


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


def spans_of(bucket: Bucket) -> list[Span]:
    ranges = contiguous_ranges(bucket)
    return [(at, min(at + CHUNK_BYTES, end)) for start, end in ranges for at in range(start, end, CHUNK_BYTES)]


class DeltaEncoder:
    """A sender's end. Workers that keep the same shards share one copy of the previous words."""

    def __init__(self) -> None:
        self._previous: dict[tuple[Hashable, Span], Tensor] = {}

    def messages(self, key: Hashable, buffer: Tensor, buckets: Mapping[str, Bucket]) -> Iterator[tuple[str, Tensor]]:
        """The bytes for each worker that reads from `buffer`. `key` names this round in every refit."""
        chunks: dict[Span, Tensor] = {}
        for name, bucket in buckets.items():
            spans = spans_of(bucket)
            chunks |= {span: self._chunk(key, span, buffer) for span in spans if span not in chunks}
            if spans:
                lengths = torch.tensor([len(chunks[span]) for span in spans], dtype=torch.int32, device=buffer.device)
                yield name, torch.cat([lengths.view(torch.int16), *(chunks[span] for span in spans)]).view(torch.uint8)

    def _chunk(self, key: Hashable, span: Span, buffer: Tensor) -> Tensor:
        current, previous = _words(buffer, span), self._previous.get((key, span))
        if previous is None:
            self._previous[key, span] = current.to("cpu", copy=True)
            return current
        delta = encode(previous.to(buffer.device), current)
        previous.copy_(current)
        return delta


class DeltaDecoder:
    """An engine worker's end. It rebuilds the whole bucket, which is then verified and loaded as in a full refit."""

    def __init__(self) -> None:
        self._previous: dict[tuple[Hashable, Span], Tensor] = {}

    def fill(self, key: Hashable, buffer: Tensor, bucket: Bucket, message: Tensor) -> None:
        spans = spans_of(bucket)
        header = 4 * len(spans)
        _require(len(message) >= header and len(message) % 2 == 0)
        message = message.cpu()
        lengths, chunks = message[:header].view(torch.int32).tolist(), message[header:].view(torch.int16)
        _require(min(lengths) >= 0 and sum(lengths) == len(chunks))
        for span, delta in zip(spans, chunks.split(lengths), strict=True):
            target = _words(buffer, span)
            if (key, span) not in self._previous:
                _require(len(delta) == len(target))
                self._previous[key, span] = torch.empty_like(delta)
            apply(self._previous[key, span], delta)
            target.copy_(self._previous[key, span])


def _words(buffer: Tensor, span: Span) -> Tensor:
    return buffer[span[0] : span[1]].view(torch.int16)


def _require(condition: bool | Tensor) -> None:
    if not condition:
        raise RunError("a refit's delta is damaged, or belongs to other weights, so its rollouts would be wrong.")
