"""pass@k, and 95% confidence intervals whose unit is the prompt, since a prompt's responses are not independent."""

import math
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float64]  # [prompts]
_Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def pass_at_k(n: int, k: int) -> Scores:
    """The chance that k of n responses include a solved one, [solved responses, 0 to n]. It is unbiased for pass@k."""
    unsolved = np.arange(n, 0, -1)
    # Each further solved response multiplies the chance that all k are unsolved by (unsolved - k) / unsolved.
    chances = 1 - np.cumprod(np.maximum(unsolved - k, 0) / unsolved)
    return np.arange(n + 1) / n if k == 1 else np.concatenate([[0], chances])


def mean_estimate(scores: Scores, lowest: float, highest: float) -> Estimate:
    """For scores of 0 or 1, this is the Agresti-Coull interval."""
    return _adjusted_wald(scores, lowest, highest, _Z**2 / 2)


def difference_estimate(differences: Scores, span: float) -> Estimate:
    """`span` is the width of the scores' range. For scores of 0 or 1, this is the Bonett-Price interval."""
    return _adjusted_wald(differences, -span, span, 1)


def _adjusted_wald(scores: Scores, lowest: float, highest: float, added: float) -> Estimate:
    """Adds pseudo-observations at each end of the range. A bootstrap would call 0 of 30 exactly 0."""
    values = np.concatenate([scores, [lowest, highest]])
    weights = np.concatenate([np.ones(len(scores)), [added, added]])
    centre = float(np.average(values, weights=weights))
    margin = _Z * math.sqrt(np.average((values - centre) ** 2, weights=weights) / weights.sum())
    return Estimate(fmean(scores.tolist()), max(centre - margin, lowest), min(centre + margin, highest))
