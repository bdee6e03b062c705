"""The language-model head: log-probabilities of labels. Logits exist for one chunk of a rank's vocabulary at once."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels.logprobs import logprob_terms, terms_and_logits
from nemo_rl.kernels.tuning import LOGITS_AT_ONCE
from nemo_rl.policy.layers.distributions import Distributions, recomputed
from nemo_rl.policy.layers.mesh import Axis
from nemo_rl.policy.layers.tokens import TokenBatch
from nemo_rl.records.replay import KeptSets
from nemo_rl.records.sampling import Sampling


@dataclass(frozen=True)
class HeadInputs:
    """The final hidden states at this context rank's labels, and this tensor rank's shard of the head."""

    states: Tensor  # [local labels, hidden]
    head: Tensor  # [this rank's vocabulary, hidden]
    local: np.ndarray  # [local labels]: their indices among all `count` labels
    count: int
    batch: TokenBatch
    chunk: int | None

    def select(self, mask: np.ndarray) -> "HeadInputs":
        """Keeps the labels in `mask`, which is [count]."""
        kept = np.flatnonzero(mask[self.local])
        return replace(self, states=self.states[self.batch.tensor(kept)], local=self.local[kept])

    def logprobs(self, labels: np.ndarray, sampling: Sampling) -> Tensor:
        """Returns [local labels, 2], as `label_logprobs` does. `labels` is [count]."""
        sets = self.batch.micro_batch.replay.kept_sets
        if not (sets and sampling.filters and (is_known := sets.sizes > 0)[self.local].any()):
            return self._from_own_logits(labels, sampling)
        if is_known[self.local].all():
            return self._over_kept_sets(labels, sets, sampling.temperature)
        unknown, known = self.select(~is_known), self.select(is_known)
        # In this order the backward pass frees the logits that the second keeps before the first needs its memory.
        parts = [unknown._from_own_logits(labels, sampling), known._over_kept_sets(labels, sets, sampling.temperature)]
        return torch.cat(parts)[self.batch.tensor(np.concatenate([unknown.local, known.local]).argsort())]

    def distributions(self, temperature: float) -> Distributions:
        return Distributions(self.states, self.head, temperature, self.batch.mesh.tensor, self.chunk)

    def all_gather(self, values: Tensor) -> Tensor:
        """Joins every context rank's [local labels, ...] into [count, ...]."""
        padded = values.new_zeros(self.count, *values.shape[1:]).index_copy(0, self.batch.tensor(self.local), values)
        return self.batch.mesh.context.sum(padded)

    def _from_own_logits(self, labels: np.ndarray, sampling: Sampling) -> Tensor:
        local_labels = self.batch.tensor(labels[self.local])
        return label_logprobs(self.states, self.head, local_labels, sampling, self.batch.mesh.tensor, self.chunk)

    def _over_kept_sets(self, labels: np.ndarray, sets: KeptSets, temperature: float) -> Tensor:
        sets = sets if len(self.local) == self.count else sets.at(self.local)
        tensor = self.batch.tensor
        inputs = tensor(labels[self.local]), tensor(sets.tokens), tensor(sets.sizes)
        return kept_logprobs(self.states, self.head, *inputs, temperature, self.batch.mesh.tensor, self.chunk)


def label_logprobs(
    hidden: Tensor, weight: Tensor, labels: Tensor, sampling: Sampling, vocabulary: Axis, chunk: int | None
) -> Tensor:
    """Returns [labels, 2]: log-probabilities under the sampled distribution, and without its top-k and top-p."""
    chunk = chunk or max(1, LOGITS_AT_ONCE // (len(weight) * (vocabulary.size if sampling.filters else 1)))
    columns = labels.long() - vocabulary.rank * len(weight)
    if not sampling.filters:
        chosen, log_sum = logprob_terms(hidden, weight, columns, sampling.temperature, chunk * len(weight))[..., None]
        return (vocabulary.sum(chosen) - _over_ranks(log_sum, vocabulary)).expand(-1, 2)
    if len(labels) <= chunk:
        return _filtered(hidden, weight, columns, sampling, vocabulary)
    chunks = zip(hidden.split(chunk), columns.split(chunk), strict=True)
    return torch.cat([recomputed(_filtered, states, weight, ids, sampling, vocabulary) for states, ids in chunks])


def kept_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    kept: Tensor,
    sizes: Tensor,
    temperature: float,
    vocabulary: Axis,
    chunk: int | None,
) -> Tensor:
    """`label_logprobs`, given the tokens that the sampler kept. `kept` has each label's `sizes` of them in turn."""
    first, sizes = vocabulary.rank * len(weight), sizes.long()
    rows = torch.repeat_interleave(sizes, output_size=len(kept))
    entries = torch.stack([rows, kept.long() - first])
    at_once = chunk * len(weight) if chunk else LOGITS_AT_ONCE
    (chosen, log_sum), logits = terms_and_logits(hidden, weight, labels.long() - first, entries, temperature, at_once)
    unfiltered = vocabulary.sum(chosen) - _over_ranks(log_sum, vocabulary)

    by_label = partial(torch.segment_reduce, lengths=sizes, unsafe=True)
    logits = vocabulary.sum(logits)
    logits = logits - by_label(logits.detach(), "max")[rows]
    # The label's logit is read from its set, so that its gradient, 1 - p, is summed before it is rounded to bfloat16.
    filtered = by_label(logits * (kept == labels[rows]), "sum") - by_label(logits.exp(), "sum").log()
    return torch.stack([filtered, unfiltered], 1)


def _filtered(hidden: Tensor, weight: Tensor, columns: Tensor, sampling: Sampling, vocabulary: Axis) -> Tensor:
    """Without the sampler's kept set, top-k and top-p need a token's logits over the whole vocabulary."""
    logits = F.linear(hidden, weight).float()
    if sampling.temperature != 1:
        logits = logits / sampling.temperature
    clamped = columns.clamp(0, len(weight) - 1)[:, None]
    chosen = vocabulary.sum(logits.gather(1, clamped) * (clamped == columns[:, None]))
    unfiltered = chosen - _over_ranks(logits.logsumexp(1, keepdim=True), vocabulary)
    # Rounding may put a sampled token just outside the trainer's nucleus, so the cut is never above it.
    cut = torch.minimum(_lowest_kept(logits.detach(), sampling, vocabulary), chosen.detach())
    kept = logits.masked_fill(logits < cut, torch.finfo(logits.dtype).min)
    return torch.cat([chosen - _over_ranks(kept.logsumexp(1, keepdim=True), vocabulary), unfiltered], 1)


def _over_ranks(log_sum: Tensor, vocabulary: Axis) -> Tensor:
    peak = vocabulary.max(log_sum)
    return peak + vocabulary.sum((log_sum - peak).exp()).log()


def _lowest_kept(logits: Tensor, sampling: Sampling, vocabulary: Axis) -> Tensor:
    """The lowest logit that sampling keeps. Top-k comes first, and top-p applies to what it leaves."""
    logits = vocabulary.all_gather(logits.T).T
    ranked = logits.sort(descending=True).values
    if sampling.top_k is not None and sampling.top_k < ranked.shape[1]:
        ranked = ranked.masked_fill(ranked < ranked[:, sampling.top_k - 1, None], -torch.inf)
    kept = ranked > -torch.inf
    if sampling.top_p < 1:
        probabilities = ranked.softmax(1)
        kept &= probabilities.cumsum(1) - probabilities < sampling.top_p
    return ranked.gather(1, kept.sum(1, keepdim=True).clamp(min=1) - 1)
