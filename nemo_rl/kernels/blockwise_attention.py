"""Attention over keys that come one block at a time. A block is [keys, kv heads, key dim + value dim].

Each block's output is weighted by its share of the softmax's sum, whose logarithm (to the base 2) is [heads, tokens].
"""

import math

import torch
from torch import Tensor

from nemo_rl.kernels import backend
from nemo_rl.kernels.key_mask import Mask

_NO_KEYS = -1e30  # the logarithm of an empty sum, as the kernel gives it


class BlockwiseOutput:
    def __init__(self, query: Tensor, factor: float, sinks: Tensor | None) -> None:
        self._query, self._factor = query, factor
        self._out: Tensor | None = None
        self._log_sum = query.new_full((1, 1), _NO_KEYS, dtype=torch.float32) if sinks is None else in_base_2(sinks)

    def add(self, block: Tensor, mask: Mask) -> None:
        run = _forward_reference
        if backend.is_fused("attention", block.device):
            from nemo_rl.kernels.attention_triton import forward_fused as run

        key, value = block.tensor_split([self._query.shape[2]], 2)
        out, log_sum = run(self._query, key, value, mask, self._factor)
        total = torch.logaddexp2(self._log_sum, log_sum)
        before, added = ((part - total).exp2().T[..., None] for part in (self._log_sum, log_sum))
        self._out = out * added if self._out is None else self._out.mul_(before).addcmul_(out, added)
        self._log_sum = total

    def result(self) -> tuple[Tensor, Tensor]:
        assert self._out is not None
        return self._out.to(self._query.dtype).contiguous(), self._log_sum.contiguous()


class BlockwiseGradients:
    def __init__(
        self, d_out: Tensor, factor: float, query: Tensor, out: Tensor, log_sum: Tensor, sinks: Tensor | None
    ) -> None:
        self._query, self._factor, self._sinks = query, factor, sinks
        self._results = out, d_out.contiguous(), log_sum
        self._d_query = torch.zeros_like(query, dtype=torch.float32)

    def add(self, block: Tensor, mask: Mask) -> Tensor:
        """Returns the block's gradient."""
        run = _backward_reference
        if backend.is_fused("attention", block.device):
            from nemo_rl.kernels.attention_triton import backward_fused as run

        key, value = block.tensor_split([self._query.shape[2]], 2)
        d_query, d_key, d_value, self._delta = run(self._query, key, value, *self._results, mask, self._factor)
        self._d_query += d_query
        return torch.cat([d_key, d_value], 2)

    def of_query(self) -> Tensor:
        return self._d_query.to(self._query.dtype)

    def of_sinks(self) -> Tensor | None:
        return None if self._sinks is None else sink_gradient(self._sinks, self._results[2], self._delta)


def in_base_2(sinks: Tensor) -> Tensor:
    return sinks.float()[:, None] / math.log(2)


def sink_gradient(sinks: Tensor, log_sum: Tensor, delta: Tensor) -> Tensor:
    """`delta` is each row's output dotted with its gradient."""
    return -((in_base_2(sinks) - log_sum).exp2() * delta).sum(1).to(sinks.dtype)


def _forward_reference(query: Tensor, key: Tensor, value: Tensor, mask: Mask, factor: float) -> tuple[Tensor, Tensor]:
    scores = _scores(query, key, mask, factor)
    log_sum = scores.logsumexp(3, keepdim=True).clamp(min=_NO_KEYS)
    out = torch.einsum("ghqk,kgd->qghd", (scores - log_sum).exp(), value.float())
    return out.flatten(1, 2).to(query.dtype), log_sum.flatten(0, 1)[..., 0] / math.log(2)


def _backward_reference(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, d_out: Tensor, log_sum: Tensor, mask: Mask, factor: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    by_group, delta = (key.shape[1], -1), (out.float() * d_out).sum(2).T
    weights = (_scores(query, key, mask, factor) - log_sum.unflatten(0, by_group)[..., None] * math.log(2)).exp()
    d_out = d_out.float().unflatten(1, by_group)
    d_weights = torch.einsum("qghd,kgd->ghqk", d_out, value.float())
    d_scores = weights * (d_weights - delta.unflatten(0, by_group)[..., None]) * (factor * query.shape[2] ** -0.5)
    d_query = torch.einsum("ghqk,kgd->qghd", d_scores, key.float()).flatten(1, 2)
    d_key = torch.einsum("ghqk,qghd->kgd", d_scores, query.float().unflatten(1, by_group))
    d_value = torch.einsum("ghqk,qghd->kgd", weights, d_out)
    return d_query.to(query.dtype), d_key.to(query.dtype), d_value.to(query.dtype), delta


def _scores(query: Tensor, key: Tensor, mask: Mask, factor: float) -> Tensor:
    """[kv heads, heads of each, tokens, keys]."""
    scores = torch.einsum("qghd,kgd->ghqk", query.float().unflatten(1, (key.shape[1], -1)), key.float())
    return scores.mul_(factor * query.shape[2] ** -0.5).masked_fill_(~mask.dense(), -torch.inf)
