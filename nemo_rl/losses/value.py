"""The loss of PPO's critic (Schulman et al. 2017), with value clipping."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.config.schema.ppo import ValueLossConfig
from nemo_rl.losses.interface import TokenValues


@dataclass(frozen=True)
class ValueLoss:
    """It reads the columns `returns`, and `old_values`, which are the values at the start of the step."""

    config: ValueLossConfig
    tokens: int  # of the whole update, over all ranks

    def __call__(self, scored: TokenValues) -> tuple[Tensor, dict[str, Tensor]]:
        values, old, returns = scored.values, scored.columns["old_values"], scored.columns["returns"]
        limit = self.config.cliprange or torch.inf
        errors = (values - returns).square()
        clipped = (values.clamp(old - limit, old + limit) - returns).square()
        loss = self.config.scale / 2 * torch.where(clipped > errors, clipped, errors).sum() / self.tokens
        return loss, {"loss": loss.detach(), "vf_clipfrac": (clipped > errors).sum() / self.tokens}
