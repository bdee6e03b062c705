"""GRPO's loss, with its relatives DAPO, GSPO and CISPO. docs/algorithm.md has the formulas.

Columns: `advantage`, `sampler` (log-probabilities), `positive` (1 on a rewarded sample), `reference` when there is a
KL penalty, and `old` unless this is the first update since sampling.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.config.schema.loss import LossConfig
from nemo_rl.losses.interface import Targets
from nemo_rl.losses.mismatch import kl_estimate, mismatch_sums


@dataclass(frozen=True)
class GrpoLoss:
    config: LossConfig
    # Of the whole update, on every rank:
    tokens: int
    samples: int
    positive_tokens: int
    mtp_weight: float = 0.0
    # Of those, what has no gradient and gets no pass. It stays in the loss's denominators, and not in the statistics'.
    skipped_tokens: int = 0
    skipped_samples: int = 0

    @property
    def needs_advantage(self) -> bool:
        """Whether a sample's gradient is 0 when its advantage is."""
        return not (
            self.config.reference_policy_kl_penalty or self.config.positive_example_nll_weight or self.mtp_weight
        )

    def __call__(self, targets: Targets) -> tuple[Tensor, dict[str, Tensor]]:
        config, current = self.config, targets.logprobs
        old = targets.columns.get("old", current.detach())
        lengths, share = targets.sample_sum(torch.ones_like(current)), self.shares(targets)

        log_ratio = current - old
        ratio = (
            targets.sample_sum(log_ratio) / lengths if config.sequence_level_importance_ratios else log_ratio
        ).exp()
        clipped = ratio.clamp(1 - config.ratio_clip_min, 1 + config.ratio_clip_max)
        surrogate = self._surrogate(current, ratio, clipped, targets.columns["advantage"])
        correction, out_of_bounds = self._correction(old - targets.columns["sampler"], targets, lengths)
        if config.use_importance_sampling_correction:
            surrogate = surrogate * correction

        kl = (self._kl(targets) * share).sum() if config.reference_policy_kl_penalty else current.new_zeros(())
        loss = (surrogate * share).sum() + config.reference_policy_kl_penalty * kl
        if config.positive_example_nll_weight and self.positive_tokens:
            nll = -(current * targets.columns["positive"]).sum() / self.positive_tokens
            loss = loss + config.positive_example_nll_weight * nll

        seen = self.tokens - self.skipped_tokens
        mismatch = mismatch_sums(targets.columns["sampler"], old, config.reference_policy_kl_type)
        statistics = {name: total / seen for name, total in mismatch.items()}
        if targets.mtp_logprobs is not None:
            statistics["mtp_loss"] = -targets.mtp_logprobs.sum() / self.tokens
            loss = loss + self.mtp_weight * statistics["mtp_loss"]
        statistics |= {
            "loss": loss,
            "kl_penalty": kl,
            "approx_entropy": -((current - targets.columns["sampler"]).exp() * current).sum() / seen,
            "sampling_importance_ratio": correction.sum() / seen,
            "is_oob_ratio": out_of_bounds,
        }
        for name, values in (("probs_ratio", ratio), ("probs_ratio_clamped", clipped)):
            statistics[name] = values.sum() / seen
            if len(values):
                statistics[f"{name}_min"], statistics[f"{name}_max"] = values.min(), values.max()
        return loss, {name: value.detach() for name, value in statistics.items()}

    def shares(self, targets: Targets) -> Tensor | float:
        """Each target's weight in the update's mean."""
        if self.config.token_level_loss:
            return 1 / self.tokens
        return 1 / (targets.sample_sum(torch.ones_like(targets.logprobs)) * self.samples)

    def _surrogate(self, current: Tensor, ratio: Tensor, clipped: Tensor, advantage: Tensor) -> Tensor:
        if self.config.disable_ppo_ratio:
            return -advantage * current
        if self.config.use_cispo:
            return -advantage * clipped.detach() * current
        surrogate = torch.maximum(-advantage * ratio, -advantage * clipped)
        if self.config.ratio_clip_c is None:
            return surrogate
        return torch.where(advantage < 0, torch.minimum(surrogate, -advantage * self.config.ratio_clip_c), surrogate)

    def _correction(self, log_weight: Tensor, targets: Targets, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's importance weight, and this micro-batch's part of the share that is out of bounds."""
        config, kind = self.config, self.config.truncated_importance_sampling_type
        by_sample = config.sequence_level_importance_ratios
        weight = (targets.sample_sum(log_weight) if by_sample else log_weight).exp().nan_to_num(0, 0, 0)
        if kind is None:
            return weight, weight.new_zeros(())
        low, high = config.truncated_importance_sampling_ratio_min or 0, config.truncated_importance_sampling_ratio
        judged = (targets.sample_sum(log_weight) / lengths).exp() if kind == "seq-mask-tis" else weight
        outside = judged != judged.clamp(low, high)
        share = (
            (outside / lengths).sum() / (self.samples - self.skipped_samples)
            if by_sample or kind == "seq-mask-tis"
            else outside.sum() / (self.tokens - self.skipped_tokens)
        )
        return weight.clamp(low, high) if kind == "tis" else weight.masked_fill(outside, 0), share

    def _kl(self, targets: Targets) -> Tensor:
        config, current = self.config, targets.unfiltered_logprobs
        raw = targets.columns["reference"] - current
        distance = _within(raw, config.kl_input_clamp_value)
        # The weight's gradient is the score-function term, without which k1 would have no expected gradient at all.
        sampled = targets.columns["sampler"] if config.use_on_policy_kl_approximation else current.detach()
        weight = (torch.where(distance == raw, current, current.detach()) - sampled).exp()
        return _within(kl_estimate(distance, config.reference_policy_kl_type) * weight, config.kl_output_clamp_value)


def _within(values: Tensor, limit: float | None) -> Tensor:
    return values if limit is None else values.clamp(-limit, limit)
