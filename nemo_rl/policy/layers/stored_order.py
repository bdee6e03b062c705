"""Tensors that store several kinds of column one after another, such as queries, keys and values."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from nemo_rl.policy.layers.mesh import Axis
from nemo_rl.policy.layers.tokens import TokenBatch


class StoredOrder:
    """A tensor rank holds one slice of the stored columns, but needs those of its heads, of every kind."""

    def __init__(self, widths: Sequence[int], tensor: Axis) -> None:
        ranks, rank = tensor.size, tensor.rank
        self.widths, self._tensor = [width // ranks for width in widths], tensor
        owners = np.concatenate([np.repeat(np.arange(ranks), width) for width in self.widths]).reshape(ranks, -1)
        self._by_owner = owners[rank].argsort(kind="stable")
        self._counts = np.bincount(owners[rank], minlength=ranks).tolist(), (owners == rank).sum(1).tolist()

    def by_head(self, stored: Tensor, batch: TokenBatch) -> list[Tensor]:
        """From [rows, this rank's slice] to [rows, this rank's columns] for each kind."""
        if self._tensor.size > 1:
            stored = self._tensor.all_to_all(stored.T[batch.tensor(self._by_owner)], *self._counts).T
        return list(stored.split(self.widths, 1))
