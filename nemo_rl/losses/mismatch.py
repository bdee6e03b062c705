"""How far the trainer's log-probabilities are from the sampler's, where they are computed."""

import math

import torch
from torch import Tensor

from nemo_rl.config.schema.loss import KlEstimator

ERROR = "logprob_error"  # what the guard limits
_EXCESS, _DIFFERS = "mult_prob_error_above_1", "differing_share"


def mismatch_sums(sampler: Tensor, trainer: Tensor, estimator: KlEstimator) -> dict[str, Tensor]:
    """Over the tokens. In float64, since the divergences are second order in a small difference."""
    sampler, trainer = sampler.double(), trainer.detach().double()
    difference, middle = trainer - sampler, torch.logaddexp(sampler, trainer) - math.log(2)
    terms = {
        _EXCESS: difference.abs().expm1(),
        _DIFFERS: (difference != 0).double(),
        "gen_kl_error": kl_estimate(difference, estimator),
        "policy_kl_error": kl_estimate(-difference, estimator),
        "js_divergence_error": (kl_estimate(trainer - middle, "k3") + kl_estimate(sampler - middle, "k3")) / 2,
    }
    return {name: values.sum() for name, values in terms.items()}


def as_metrics(statistics: dict[str, float], tokens: int) -> dict[str, float]:
    """Finishes an update's means of `mismatch_sums`. The 1 comes last, as rounded shares need not add up to it."""
    others = {name: value for name, value in statistics.items() if name not in (_EXCESS, _DIFFERS)}
    differing = round(statistics[_DIFFERS] * tokens)
    return others | {"token_mult_prob_error": 1 + statistics[_EXCESS], "differing_tokens": differing}


def kl_estimate(log_ratio: Tensor, estimator: KlEstimator) -> Tensor:
    if estimator == "k1":
        return -log_ratio
    return log_ratio.square() / 2 if estimator == "k2" else log_ratio.expm1() - log_ratio
