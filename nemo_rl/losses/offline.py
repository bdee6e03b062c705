"""The losses of SFT, DPO and reward models. Each holds its whole batch's denominator, so micro-batches add up.

A preference pair is two neighbouring samples of one micro-batch, the chosen one first.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.config.schema.offline import DpoConfig
from nemo_rl.losses.interface import ScoredTokens, TokenValues

Statistics = dict[str, Tensor]


@dataclass(frozen=True)
class SftLoss:
    """The negative log-likelihood of the tokens inside the loss mask."""

    tokens: int
    mtp_weight: float = 0.0

    def __call__(self, scored: ScoredTokens) -> tuple[Tensor, Statistics]:
        loss, statistics = -scored.logprobs.sum() / self.tokens, {}
        if scored.mtp_logprobs is not None:
            statistics["mtp_loss"] = -scored.mtp_logprobs.sum() / self.tokens
            loss = loss + self.mtp_weight * statistics["mtp_loss"]
        return loss, _detached(statistics | {"loss": loss})


@dataclass(frozen=True)
class DpoLoss:
    """Direct preference optimization (Rafailov et al. 2023).

    It reads the column `reference`: the mean log-probability of the sample's tokens under the reference model.
    """

    config: DpoConfig
    pairs: int

    def __call__(self, scored: ScoredTokens) -> tuple[Tensor, Statistics]:
        config, logprobs = self.config, scored.logprobs.double()  # two long sums nearly cancel
        lengths = scored.by_sample(torch.ones_like(logprobs))
        log_ratios = scored.by_sample(logprobs - scored.columns["reference"])
        rewards = log_ratios / lengths if config.preference_average_log_probs else log_ratios
        statistics = _preferences(rewards, self.pairs, config.reference_policy_kl_penalty)
        likelihoods = scored.by_sample(logprobs) / (lengths if config.sft_average_log_probs else 1)
        preference, sft = statistics["loss"], -likelihoods[::2].sum() / self.pairs
        loss = config.preference_loss_weight * preference + config.sft_loss_weight * sft
        return loss.float(), _detached(statistics | {"loss": loss, "preference_loss": preference, "sft_loss": sft})


@dataclass(frozen=True)
class BradleyTerryLoss:
    """A reward model's loss. Each sample has one label, whose value is the score of the whole conversation."""

    pairs: int

    def __call__(self, scored: TokenValues) -> tuple[Tensor, Statistics]:
        statistics = _preferences(scored.values, self.pairs)
        return statistics["loss"], _detached(statistics)


def _preferences(rewards: Tensor, pairs: int, scale: float = 1.0) -> Statistics:
    chosen, rejected = rewards[::2], rewards[1::2]
    sums = {
        "loss": -F.logsigmoid(scale * (chosen - rejected)).sum(),
        "accuracy": (chosen > rejected).sum(),
        "rewards_chosen_mean": chosen.sum(),
        "rewards_rejected_mean": rejected.sum(),
    }
    return {name: total / pairs for name, total in sums.items()}


def _detached(statistics: Statistics) -> Statistics:
    return {name: value.detach() for name, value in statistics.items()}
