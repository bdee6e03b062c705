"""The MoE router. It chooses each token's experts, or replays the engine's choice (routing replay)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.models.architecture import Experts
from nemo_rl.policy.layers.moe_traffic import replayed_routes
from nemo_rl.policy.layers.tokens import TokenBatch


class MoERouter(nn.Module):
    def __init__(self, shape: Experts, hidden: int, layer: int, config: MegatronConfig) -> None:
        super().__init__()
        self.shape = shape
        self.dtype = torch.float64 if config.moe_router_dtype == "fp64" else torch.float32
        self.column = sorted(shape.layers).index(layer)
        self.weight = nn.Parameter(torch.empty(shape.count, hidden))
        self.bias = nn.Parameter(torch.empty(shape.count)) if shape.clamped else None
        if not shape.softmax:
            self.e_score_correction_bias = nn.Parameter(torch.empty(shape.count, dtype=torch.float32))

    def forward(self, x: Tensor, batch: TokenBatch) -> tuple[Tensor, Tensor]:
        """Returns each token's experts and their weights, both [tokens, top-k]."""
        logits = self.logits(x)
        scores = self.scores(logits)
        ranking = logits if self.shape.softmax else self._in_best_groups(scores + self.e_score_correction_bias)
        choices = ranking.topk(self.shape.per_token).indices
        routed_experts = batch.micro_batch.replay.routed_experts
        if routed_experts is not None and self.column < routed_experts.shape[1]:  # an MTP layer has none
            choices = self._replayed(choices, len(routed_experts), batch)
        if batch.mesh.moe.size > 1:  # a recomputed layer reuses the first pass's counts, so it must choose alike
            choices = batch.choices.setdefault(self.column, choices)
        return choices, self.weights_of(choices, scores)

    def logits(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.dtype)
        return F.linear(x.to(self.dtype), self.weight.to(self.dtype), bias)

    def scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(1) if self.shape.softmax else logits.sigmoid()

    def weights_of(self, choices: Tensor, scores: Tensor) -> Tensor:
        weights = scores.gather(1, choices)
        if self.shape.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return (weights * self.shape.scale).float()

    def _in_best_groups(self, ranking: Tensor) -> Tensor:
        """Group-limited routing, as in DeepSeek-V3: a group's score is the sum of its two best experts' scores."""
        if self.shape.groups == 1:
            return ranking
        grouped = ranking.unflatten(1, (self.shape.groups, -1))
        best = grouped.topk(2).values.sum(2).topk(self.shape.groups_per_token).indices
        is_left_out = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, False)
        return grouped.masked_fill(is_left_out[..., None], -torch.inf).flatten(1)

    def _replayed(self, choices: Tensor, routed_tokens: int, batch: TokenBatch) -> Tensor:
        replayed = batch.tensor(replayed_routes(batch, self.shape, self.column))
        is_given = batch.tensor(batch.shard_tokens < routed_tokens)
        differs = (choices.sort().values != replayed.sort().values).any(1)
        batch.replay_counts[self.column] = torch.stack([(differs & is_given).sum(), is_given.sum()])
        return replayed
