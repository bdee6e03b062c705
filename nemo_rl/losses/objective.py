"""What an update minimises: the per-token loss averaged over the update, plus the KL penalty and auxiliary losses.

It reads the columns `advantage`, `sampler` (log-probabilities), `positive` (1 on a rewarded sample), `reference` when
there is a KL penalty, and `old` unless this is the first update since sampling. A split tree also needs
`current`, its log-probabilities under the current weights, if the objective `needs_whole_samples`.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nemo_rl.config.import_paths import import_function
from nemo_rl.config.schema.loss import LossConfig
from nemo_rl.environments.errors import blaming
from nemo_rl.errors import RunError
from nemo_rl.losses.grpo import grpo_loss
from nemo_rl.losses.interface import LossInputs, LossOutputs, ScoredTokens
from nemo_rl.losses.mismatch import ERROR, kl_estimate, mismatch_sums


@dataclass(frozen=True)
class Objective:
    config: LossConfig
    # The totals of the whole update, over all ranks:
    tokens: int
    samples: int
    positive_tokens: int
    mtp_weight: float = 0.0
    trains_indexer: bool = False  # its loss is computed in the layers, from every sample
    # Samples without a gradient get no pass. They stay in the loss's denominators, and not in the statistics'.
    skipped_tokens: int = 0
    skipped_samples: int = 0

    @property
    def needs_advantage(self) -> bool:
        """Whether a sample's gradient is 0 when its advantage is."""
        config = self.config
        other_terms = config.reference_policy_kl_penalty or config.positive_example_nll_weight or self.mtp_weight
        return not (other_terms or config.custom or self.trains_indexer)

    @property
    def needs_whole_samples(self) -> bool:
        """Whether a token's loss may depend on the other tokens of its sample."""
        config = self.config
        by_sample = config.sequence_level_importance_ratios or config.custom
        return bool(by_sample or config.truncated_importance_sampling_type == "seq-mask-tis")

    def __call__(self, scored: ScoredTokens) -> tuple[Tensor, dict[str, Tensor]]:
        config, logprobs, sampler = self.config, scored.logprobs, scored.columns["sampler"]
        old = scored.columns.get("old", logprobs.detach())
        if scored.split and self.needs_whole_samples:
            # Every token's loss sends a gradient to this part's tokens, and only their own loss is reported.
            own = scored.split.own
            terms, metrics, outside = self._terms(scored.whole())
            loss = terms[own].sum().detach() + (terms - terms.detach()).sum()
            metrics, outside = {name: values[own] for name, values in metrics.items()}, outside[own]
        else:
            terms, metrics, outside = self._terms(scored)
            loss = terms.sum()

        penalty = config.reference_policy_kl_penalty
        kl = (self._kl_penalty(scored) * self.shares(scored)).sum() if penalty else logprobs.new_zeros(())
        loss = loss + penalty * kl
        if config.positive_example_nll_weight and self.positive_tokens:
            nll = -(logprobs * scored.columns["positive"]).sum() / self.positive_tokens
            loss = loss + config.positive_example_nll_weight * nll

        seen = self.tokens - self.skipped_tokens
        mismatch = mismatch_sums(sampler, old, config.reference_policy_kl_type)
        mismatch[ERROR] = (logprobs.detach().double() - sampler).abs().sum()  # of this very pass, even beside `old`
        statistics = {name: total / seen for name, total in mismatch.items()}
        if scored.mtp_logprobs is not None:
            statistics["mtp_loss"] = -scored.mtp_logprobs.sum() / self.tokens
            loss = loss + self.mtp_weight * statistics["mtp_loss"]
        statistics |= {"loss": loss, "kl_penalty": kl, "is_oob_ratio": self._share_of(outside, scored)}
        statistics["approx_entropy"] = -((logprobs - sampler).exp() * logprobs).sum() / seen
        for name, values in metrics.items():
            if not name.endswith(("_min", "_max")):
                statistics[name] = values.sum() / seen
            elif len(values):
                statistics[name] = values.min() if name.endswith("_min") else values.max()
        return loss, {name: value.detach() for name, value in statistics.items()}

    def shares(self, scored: ScoredTokens) -> Tensor | float:
        """Each token's weight in the update's mean."""
        if self.config.token_level_loss:
            return 1 / self.tokens
        return 1 / (scored.sample_lengths() * self.samples)

    def _terms(self, scored: ScoredTokens) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """For each token: its term of the loss, its metrics, and whether its importance weight is out of bounds."""
        config, sampler, lengths = self.config, scored.columns["sampler"], scored.sample_lengths()
        old = scored.columns.get("old", scored.logprobs.detach())
        importance, outside = self._importance_weights(old - sampler, scored, lengths)
        batch = LossInputs(
            logprobs=scored.logprobs,
            old_logprobs=old,
            sampler_logprobs=sampler,
            reference_logprobs=scored.columns.get("reference"),
            advantages=scored.columns["advantage"],
            importance_weights=importance if config.use_importance_sampling_correction else torch.ones_like(old),
            response_sum=scored.sample_sum,
            response_lengths=lengths,
            config=config,
        )
        outputs = _custom_loss(batch) if config.custom else grpo_loss(batch)
        metrics = outputs.metrics | {"sampling_importance_ratio": importance}
        return outputs.per_token * self.shares(scored), metrics, outside

    def _importance_weights(self, log_weight: Tensor, scored: ScoredTokens, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's importance weight, and whether it is out of bounds."""
        config, kind = self.config, self.config.truncated_importance_sampling_type
        by_sample = config.sequence_level_importance_ratios
        weight = (scored.sample_sum(log_weight) if by_sample else log_weight).exp().nan_to_num(0, 0, 0)
        if kind is None:
            return weight, torch.zeros_like(weight, dtype=torch.bool)
        low, high = config.truncated_importance_sampling_ratio_min or 0, config.truncated_importance_sampling_ratio
        judged = (scored.sample_sum(log_weight) / lengths).exp() if kind == "seq-mask-tis" else weight
        outside = judged != judged.clamp(low, high)
        return weight.clamp(low, high) if kind == "tis" else weight.masked_fill(outside, 0), outside

    def _share_of(self, outside: Tensor, scored: ScoredTokens) -> Tensor:
        """This micro-batch's part of the share of samples, or of tokens, that is out of bounds."""
        config = self.config
        if config.sequence_level_importance_ratios or config.truncated_importance_sampling_type == "seq-mask-tis":
            return (outside / scored.sample_lengths()).sum() / (self.samples - self.skipped_samples)
        return outside.sum() / (self.tokens - self.skipped_tokens)

    def _kl_penalty(self, scored: ScoredTokens) -> Tensor:
        """The KL penalty of each token: an estimate of the policy's divergence from the reference model."""
        config, logprobs = self.config, scored.unfiltered_logprobs
        raw = scored.columns["reference"] - logprobs
        distance = _clamped(raw, config.kl_input_clamp_value)
        # The weight's gradient is the score-function term, without which k1 would have no expected gradient at all.
        sampled = scored.columns["sampler"] if config.use_on_policy_kl_approximation else logprobs.detach()
        weight = (torch.where(distance == raw, logprobs, logprobs.detach()) - sampled).exp()
        return _clamped(kl_estimate(distance, config.reference_policy_kl_type) * weight, config.kl_output_clamp_value)


def _custom_loss(batch: LossInputs) -> LossOutputs:
    if not len(batch.logprobs):  # a micro-batch that only keeps its rank in step
        return LossOutputs(batch.logprobs)
    copies: dict[str, Any] = {name: value.clone() for name, value in vars(batch).items() if isinstance(value, Tensor)}
    with blaming("loss_fn.custom"):  # it gets copies, since our tensors share memory and it may change them in place
        outputs = import_function(str(batch.config.custom))(replace(batch, **copies), **batch.config.options)
    if not isinstance(outputs, LossOutputs):
        raise RunError(f"loss_fn.custom returned a {type(outputs).__name__}.\n  Return LossOutputs(per_token=...).")
    for name, values in [("per_token", outputs.per_token), *outputs.metrics.items()]:
        if not isinstance(values, Tensor) or values.shape != batch.logprobs.shape:
            found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise RunError(f"loss_fn.custom's {name} is {found}.\n  Return a tensor of [{len(batch.logprobs)}] tokens.")
    if torch.is_grad_enabled() and not outputs.per_token.requires_grad:
        raise RunError("loss_fn.custom has no gradient, so it would train nothing.\n  Compute it from batch.logprobs.")
    return LossOutputs(outputs.per_token, {f"custom/{name}": values for name, values in outputs.metrics.items()})


def _clamped(values: Tensor, limit: float | None) -> Tensor:
    return values if limit is None else values.clamp(-limit, limit)
