"""Generalised advantage estimation (Schulman et al. 2016). It skips the tokens that a tool wrote."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nemo_rl.config.schema.ppo import GaeConfig

Doubles = NDArray[np.float64]


@dataclass(frozen=True)
class GaeResult:
    advantages: Doubles  # [labels]: for the policy
    returns: Doubles  # [labels]: the critic's targets


def turn_starts(loss_mask: NDArray[np.bool_]) -> NDArray[np.intp]:
    """The index of each turn's first token among the labels."""
    return np.flatnonzero(np.diff(np.flatnonzero(loss_mask), prepend=-2) > 1)


def estimate(rewards: Doubles, values: Doubles, loss_mask: NDArray[np.bool_], config: GaeConfig) -> GaeResult:
    """`values[i]` is the critic's value before label `i`. Nothing follows an episode's end, even a truncated one's."""
    starts = turn_starts(loss_mask) if config.gae_over == "turn" else np.arange(len(rewards))
    before = values[starts]
    errors = np.add.reduceat(rewards, starts) + config.gae_gamma * np.append(before[1:], 0) - before
    of_value, of_policy = (
        config.gae_lambda if own is None else own for own in (config.gae_lambda_value, config.gae_lambda_policy)
    )
    if config.length_adaptive_alpha:
        of_policy = max(0, 1 - 1 / (config.length_adaptive_alpha * len(starts)))
    lengths = np.diff(starts, append=len(rewards))
    return GaeResult(
        advantages=_discounted_sums(errors, config.gae_gamma * of_policy).repeat(lengths),
        returns=(_discounted_sums(errors, config.gae_gamma * of_value) + before).repeat(lengths),
    )


def estimate_by_branch(
    rewards: Doubles, values: Doubles, masks: Sequence[NDArray[np.bool_]], config: GaeConfig
) -> GaeResult:
    """Each branch of a tree is an episode of its own, since the critic's value in one knows nothing of the others."""
    ends = np.cumsum([mask.sum() for mask in masks])[:-1]
    results = [
        estimate(*own, config) for own in zip(np.split(rewards, ends), np.split(values, ends), masks, strict=True)
    ]
    return GaeResult(np.concatenate([r.advantages for r in results]), np.concatenate([r.returns for r in results]))


def normalised(advantages: Sequence[Doubles]) -> list[Doubles]:
    """Over the tokens of all responses together. A lone token has no spread, and keeps its advantage."""
    joined = np.concatenate(advantages)
    mean, spread = (joined.mean(), np.sqrt(joined.var(ddof=1) + 1e-8)) if len(joined) > 1 else (0, 1)
    return [(own - mean) / spread for own in advantages]


def explained_variance(values: Doubles, returns: Doubles) -> float:
    """1 for a perfect critic, and 0 for a constant one, or where the returns do not vary."""
    return float(1 - (returns - values).var() / returns.var()) if returns.var() > 1e-12 else 0.0


def _discounted_sums(terms: Doubles, factor: float) -> Doubles:
    """Each term plus `factor` times the next sum. Each pass doubles the span that is summed, so there are few."""
    sums, span = terms.copy(), 1
    while span < len(sums):
        sums[:-span] += factor**span * sums[span:]
        span *= 2
    return sums
