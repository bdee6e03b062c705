"""Losses, as pure functions of log-probabilities. docs/extending.md shows how to write one."""

from nemo_rl.losses.grpo import grpo_loss
from nemo_rl.losses.interface import LossInputs, LossOutputs

__all__ = ["LossInputs", "LossOutputs", "grpo_loss"]
