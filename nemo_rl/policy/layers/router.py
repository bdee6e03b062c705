"""Choosing each row's experts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.models.architecture import Experts
from nemo_rl.policy.layers.rows import Rows


class Router(nn.Module):
    def __init__(self, shape: Experts, hidden: int, layer: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.dtype, self.layer = shape, dtype, layer
        self.weight = nn.Parameter(torch.empty(shape.count, hidden))
        self.e_score_correction_bias = nn.Parameter(torch.empty(shape.count, dtype=torch.float32))

    def forward(self, x: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        """Each row's experts and their weights. The bias only selects."""
        scores = F.linear(x.to(self.dtype), self.weight.to(self.dtype)).sigmoid()
        choices = (scores + self.e_score_correction_bias).topk(self.shape.per_token).indices
        weights = scores.gather(1, choices)
        if self.shape.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return choices, (weights * self.shape.scale).float()
