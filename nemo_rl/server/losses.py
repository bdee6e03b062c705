"""The SDK's losses: cross-entropy, importance sampling and PPO's clipped objective. Each is a sum over tokens."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.losses.interface import ScoredTokens

INPUTS = {
    "cross_entropy": ("weights",),
    "importance_sampling": ("logprobs", "advantages"),
    "ppo": ("logprobs", "advantages"),
}


@dataclass(frozen=True)
class TokenLoss:
    name: str
    clip_low_threshold: float = 0.8  # PPO's bounds on the ratio
    clip_high_threshold: float = 1.2

    def __call__(self, scored: ScoredTokens) -> tuple[Tensor, dict[str, Tensor]]:
        return self.total(scored.logprobs, scored.columns), {}

    def total(self, logprobs: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """A client normalises the sum through its weights or advantages."""
        if self.name == "cross_entropy":
            return -(logprobs * inputs["weights"]).sum()
        ratio, advantages = (logprobs - inputs["logprobs"]).exp(), inputs["advantages"]
        if self.name == "importance_sampling":
            return -(ratio * advantages).sum()
        clipped = ratio.clamp(self.clip_low_threshold, self.clip_high_threshold)
        return -torch.minimum(ratio * advantages, clipped * advantages).sum()
