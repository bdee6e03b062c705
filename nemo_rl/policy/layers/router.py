"""Choosing each row's experts, or replaying the engine's choice."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.models.architecture import Experts
from nemo_rl.policy.layers.tokens import TokenBatch


class Router(nn.Module):
    def __init__(self, shape: Experts, hidden: int, layer: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.dtype = shape, dtype
        self._column = sorted(shape.layers).index(layer)
        self.replay_counts: Tensor | None = None  # of its latest pass: the rows it would route otherwise, and all
        self.weight = nn.Parameter(torch.empty(shape.count, hidden))
        self.bias = nn.Parameter(torch.empty(shape.count)) if shape.clamped else None
        if not shape.softmax:
            self.e_score_correction_bias = nn.Parameter(torch.empty(shape.count, dtype=torch.float32))

    def forward(self, x: Tensor, rows: TokenBatch) -> tuple[Tensor, Tensor]:
        """Each row's experts and their weights."""
        bias = None if self.bias is None else self.bias.to(self.dtype)
        logits = F.linear(x.to(self.dtype), self.weight.to(self.dtype), bias)
        scores = logits.softmax(1) if self.shape.softmax else logits.sigmoid()
        merits = logits if self.shape.softmax else self._in_best_groups(scores + self.e_score_correction_bias)
        choices = merits.topk(self.shape.per_token).indices
        if (routed_experts := rows.batch.routed_experts) is not None and self._column < routed_experts.shape[
            1
        ]:  # an MTP layer has none
            choices = self._replayed(choices, routed_experts[:, self._column], rows)
        weights = scores.gather(1, choices)
        if self.shape.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return choices, (weights * self.shape.scale).float()

    def _in_best_groups(self, merits: Tensor) -> Tensor:
        """A group is as good as its two best experts together."""
        if self.shape.groups == 1:
            return merits
        grouped = merits.unflatten(1, (self.shape.groups, -1))
        best = grouped.topk(2).values.sum(2).topk(self.shape.groups_per_token).indices
        is_left_out = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, False)
        return grouped.masked_fill(is_left_out[..., None], -torch.inf).flatten(1)

    def _replayed(self, own: Tensor, routed_experts: np.ndarray, rows: TokenBatch) -> Tensor:
        """Routes are sharded by the very code that shards the tokens. Padding routes itself."""
        padded = np.full((len(rows.batch.tokens), routed_experts.shape[1]), -1, np.int16)
        padded[: len(routed_experts)] = routed_experts
        theirs = rows.shard(padded).long()
        is_given = theirs[:, :1] >= 0
        differs = (own.sort().values != theirs.sort().values).any(1, keepdim=True)
        self.replay_counts = torch.stack([(differs & is_given).sum(), is_given.sum()])
        return torch.where(is_given, theirs, own)
