"""A micro-batch as paged attention reads it. Sequences that share a prefix name the same keys in a block table."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from nemo_rl.policy.layers.tokens import TokenBatch

_TILE = 32  # the kernel reads a whole tile of the table, also beyond a sequence's end


@dataclass(frozen=True)
class Sequences:
    """This context rank's tokens, cut wherever one does not follow the one before. Each part ends its own sequence."""

    positions: Tensor  # [tokens]
    query_starts: Tensor  # [sequences + 1]
    key_counts: Tensor  # [sequences]
    keys: Tensor  # [sequences, longest]: the indices in the micro-batch of each sequence's tokens

    @classmethod
    def of(cls, batch: TokenBatch) -> "Sequences":
        if batch not in _KNOWN:
            _KNOWN[batch] = cls._built(batch)
        return _KNOWN[batch]

    @classmethod
    def _built(cls, batch: TokenBatch) -> "Sequences":
        micro_batch = batch.micro_batch
        tokens, places = batch.locate(np.arange(len(micro_batch.tokens)))
        tokens = tokens[places.argsort()]
        cuts = 1 + np.flatnonzero(micro_batch.previous_tokens()[tokens[1:]] != tokens[:-1])
        bounds = np.array([0, *cuts, len(tokens)], np.int32)
        spans = micro_batch.visible_spans()[tokens[bounds[1:] - 1]].reshape(len(bounds) - 1, -1, 2)
        paths = [np.concatenate([np.arange(start, stop) for start, stop in ranges]) for ranges in spans]
        counts = np.array(list(map(len, paths)), np.int32)
        keys = np.zeros((len(paths), counts.max() + -counts.max() % _TILE), np.int32)
        for row, path in zip(keys, paths, strict=True):
            row[: len(path)] = path
        return cls(batch.local(micro_batch.positions).long(), *map(batch.tensor, (bounds, counts, keys)))


_KNOWN = WeakKeyDictionary[TokenBatch, Sequences]()  # every layer asks
