"""Log-probabilities of chosen tokens. Logits exist for one chunk of rows, and one rank's vocabulary, at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_rl.planning.activations import LOGITS_AT_ONCE
from nemo_rl.policy.layers.mesh import Axis
from nemo_rl.records.sampling import Sampling


def target_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, sampling: Sampling, vocabulary: Axis, chunk: int | None
) -> Tensor:
    """[targets, 2]: under the distribution that is sampled, and under that without top-k and top-p."""
    chunk = chunk or max(1, LOGITS_AT_ONCE // (len(weight) * (vocabulary.size if sampling.filters else 1)))
    if len(targets) <= chunk:
        return _chunk(hidden, weight, targets, sampling, vocabulary)
    return torch.cat(
        [
            checkpoint(_chunk, rows, weight, own, sampling, vocabulary, use_reentrant=False, preserve_rng_state=False)
            for rows, own in zip(hidden.split(chunk), targets.split(chunk), strict=True)
        ]
    )


def _chunk(hidden: Tensor, weight: Tensor, targets: Tensor, sampling: Sampling, vocabulary: Axis) -> Tensor:
    logits = F.linear(hidden, weight).float()
    if sampling.temperature != 1:
        logits = logits / sampling.temperature
    columns = targets.long()[:, None] - vocabulary.rank * len(weight)
    is_ours = (columns >= 0) & (columns < len(weight))
    chosen = vocabulary.sum(logits.gather(1, columns.clamp(0, len(weight) - 1)) * is_ours)
    unfiltered = chosen - _log_sum_exp(logits, vocabulary)
    if not sampling.filters:
        return unfiltered.expand(-1, 2)
    # Rounding may put a sampled token just outside the trainer's nucleus, so the cut is never above it.
    cut = torch.minimum(_lowest_kept(logits.detach(), sampling, vocabulary), chosen.detach())
    filtered = chosen - _log_sum_exp(logits.masked_fill(logits < cut, torch.finfo(logits.dtype).min), vocabulary)
    return torch.cat([filtered, unfiltered], 1)


def _log_sum_exp(logits: Tensor, vocabulary: Axis) -> Tensor:
    own = logits.logsumexp(1, keepdim=True)
    peak = vocabulary.max(own)
    return peak + vocabulary.sum((own - peak).exp()).log()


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
