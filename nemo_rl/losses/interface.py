"""What a loss is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from nemo_rl.config.schema.loss import LossConfig


@dataclass(frozen=True)
class LossInputs:
    """A micro-batch's tokens inside the loss mask. Every tensor is [tokens], and holds only whole responses."""

    logprobs: Tensor  # under the current weights; the only tensor with a gradient
    old_logprobs: Tensor  # under the weights at the start of the step
    sampler_logprobs: Tensor  # as the engine reported them
    reference_logprobs: Tensor | None  # under the starting weights, if the recipe has a KL penalty
    advantages: Tensor
    importance_weights: Tensor  # the recipe's importance sampling correction, or 1 where it is off
    response_sum: Callable[[Tensor], Tensor]  # gives each token the sum of a tensor over its response
    response_lengths: Tensor
    config: LossConfig  # the recipe's loss_fn section


@dataclass(frozen=True)
class LossOutputs:
    """Every tensor is [tokens]. The trainer averages them over the whole update, so no layout changes the result."""

    per_token: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)  # a name that ends in _min or _max logs that extreme


@dataclass(frozen=True)
class SplitSamples:
    """All the labels of a micro-batch's samples, of which other micro-batches have some since a tree was split."""

    own: Tensor  # [labels]: where the micro-batch's are among them
    sample_index: Tensor  # [all labels]
    columns: dict[str, Tensor]  # each [all labels]


@dataclass(frozen=True)
class ScoredTokens:
    """What the policy computes for a micro-batch's labels. Only a tree is ever split between micro-batches."""

    logprobs: Tensor  # [labels]: under the distribution that is sampled
    unfiltered_logprobs: Tensor  # [labels]: the same without top-k and top-p
    columns: dict[str, Tensor]  # each [labels]
    sample_index: Tensor  # [labels]
    samples: int
    mtp_logprobs: Tensor | None = None  # of the labels that have two tokens before them, predicted from the first
    teacher_kl: Tensor | None = None  # [labels]: the divergence from each sample's teacher
    split: SplitSamples | None = None  # None if every sample is whole

    def whole(self) -> "ScoredTokens":
        """With the labels of other micro-batches too, whose log-probabilities are the column `current`."""
        if not (split := self.split):
            return self
        logprobs = split.columns["current"].index_copy(0, split.own, self.logprobs)
        return ScoredTokens(logprobs, logprobs, split.columns, split.sample_index, self.samples)

    def sample_lengths(self) -> Tensor:
        """Gives each label the number of labels of its whole sample."""
        index = (self.split or self).sample_index
        ones = self.logprobs.new_ones(len(index))
        return ones.new_zeros(self.samples).index_add(0, index, ones)[self.sample_index]

    def sample_sum(self, values: Tensor) -> Tensor:
        """Gives each label the sum of `values` over its sample."""
        return self.by_sample(values)[self.sample_index]

    def by_sample(self, values: Tensor) -> Tensor:
        """Sums [labels] into [samples]."""
        assert not self.split, "a sum over a split sample needs `whole`"
        return values.new_zeros(self.samples).index_add(0, self.sample_index, values)


@dataclass(frozen=True)
class TokenValues:
    """What a model with a score head computes: for each label, the value of the tokens before it."""

    values: Tensor  # [labels]
    columns: dict[str, Tensor]  # each [labels]


# What the policy differentiates. It holds the update's denominators, so its values add up over micro-batches and
# ranks. So do its statistics, except those whose names end in _min or _max.
Loss = Callable[[Any], tuple[Tensor, dict[str, Tensor]]]  # of `ScoredTokens`, or with a score head of `TokenValues`
