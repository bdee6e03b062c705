"""Log-probabilities of chosen tokens. Logits are made a chunk at a time, of one rank's vocabulary."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_rl.kernels.logprobs import logprob_terms
from nemo_rl.planning.activations import LOGITS_AT_ONCE
from nemo_rl.policy.layers.distributions import Distributions
from nemo_rl.policy.layers.mesh import Axis, Mesh
from nemo_rl.policy.layers.tokens import TokenBatch
from nemo_rl.records.sampling import Sampling


@dataclass(frozen=True)
class Readout:
    """The final states at those of `count` targets that this context rank has, and this tensor rank's head."""

    states: Tensor  # [ours, hidden]
    head: Tensor
    ours: np.ndarray
    count: int
    rows: TokenBatch
    mesh: Mesh
    chunk: int | None

    def only(self, wanted: np.ndarray) -> "Readout":
        """`wanted` is a mask over all targets."""
        kept = np.flatnonzero(wanted[self.ours])
        return replace(self, states=self.states[self.rows.tensor(kept)], ours=self.ours[kept])

    def logprobs(self, targets: np.ndarray, sampling: Sampling) -> Tensor:
        """[ours, 2]"""
        own = self.rows.tensor(targets[self.ours])
        return target_logprobs(self.states, self.head, own, sampling, self.mesh.tensor, self.chunk)

    def distributions(self, temperature: float) -> Distributions:
        return Distributions(self.states, self.head, temperature, self.mesh.tensor, self.chunk)

    def whole(self, own: Tensor) -> Tensor:
        """[count, ...], from every context rank's [ours, ...]."""
        spread = own.new_zeros(self.count, *own.shape[1:]).index_copy(0, self.rows.tensor(self.ours), own)
        return self.mesh.context.sum(spread)


def target_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, sampling: Sampling, vocabulary: Axis, chunk: int | None
) -> Tensor:
    """[targets, 2]: under the distribution that is sampled, and under that without top-k and top-p."""
    chunk = chunk or max(1, LOGITS_AT_ONCE // (len(weight) * (vocabulary.size if sampling.filters else 1)))
    columns = targets.long() - vocabulary.rank * len(weight)
    if not sampling.filters:
        chosen, log_sum = logprob_terms(hidden, weight, columns, sampling.temperature, chunk * len(weight))[..., None]
        return (vocabulary.sum(chosen) - _over_ranks(log_sum, vocabulary)).expand(-1, 2)
    if len(targets) <= chunk:
        return _filtered(hidden, weight, columns, sampling, vocabulary)
    again = partial(checkpoint, _filtered, use_reentrant=False, preserve_rng_state=False)
    chunks = zip(hidden.split(chunk), columns.split(chunk), strict=True)
    return torch.cat([again(rows, weight, own, sampling, vocabulary) for rows, own in chunks])


def _filtered(hidden: Tensor, weight: Tensor, columns: Tensor, sampling: Sampling, vocabulary: Axis) -> Tensor:
    """The cut needs whole rows of logits."""
    logits = F.linear(hidden, weight).float()
    if sampling.temperature != 1:
        logits = logits / sampling.temperature
    places = columns.clamp(0, len(weight) - 1)[:, None]
    chosen = vocabulary.sum(logits.gather(1, places) * (places == columns[:, None]))
    unfiltered = chosen - _over_ranks(logits.logsumexp(1, keepdim=True), vocabulary)
    # Rounding may put a sampled token just outside the trainer's nucleus, so the cut is never above it.
    cut = torch.minimum(_lowest_kept(logits.detach(), sampling, vocabulary), chosen.detach())
    kept = logits.masked_fill(logits < cut, torch.finfo(logits.dtype).min)
    return torch.cat([chosen - _over_ranks(kept.logsumexp(1, keepdim=True), vocabulary), unfiltered], 1)


def _over_ranks(log_sum: Tensor, vocabulary: Axis) -> Tensor:
    peak = vocabulary.max(log_sum)
    return peak + vocabulary.sum((log_sum - peak).exp()).log()


def _lowest_kept(logits: Tensor, sampling: Sampling, vocabulary: Axis) -> Tensor:
    """Top-k comes first, and top-p applies to what it leaves."""
    logits = vocabulary.gather(logits.T).T
    ranked = logits.sort(descending=True).values
    if sampling.top_k is not None and sampling.top_k < ranked.shape[1]:
        ranked = ranked.masked_fill(ranked < ranked[:, sampling.top_k - 1, None], -torch.inf)
    kept = ranked > -torch.inf
    if sampling.top_p < 1:
        probabilities = ranked.softmax(1)
        kept &= probabilities.cumsum(1) - probabilities < sampling.top_p
    return ranked.gather(1, kept.sum(1, keepdim=True).clamp(min=1) - 1)
