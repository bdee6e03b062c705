"""Trading tokens for heads among the context ranks (Ulysses), for layers that need a whole sequence at once.

Without context parallelism, each function returns its input.
"""

import math

from torch import Tensor

from nemo_rl.policy.layers.collectives import Pending
from nemo_rl.policy.layers.tokens import TokenBatch


def to_heads(x: Tensor, batch: TokenBatch) -> Pending:
    """From [this rank's tokens, heads, ...] to [all tokens in the micro-batch's order, this rank's heads, ...]."""
    axis = batch.mesh.context
    if axis.size == 1:
        return Pending.ready(x)
    by_rank = _by_rank(x, 1, axis.size).transpose(0, 1).flatten(0, 1)
    return axis.start_all_to_all(by_rank, "tokens for heads").then(batch.in_token_order)


def to_tokens(x: Tensor, batch: TokenBatch) -> Pending:
    """From [all tokens, this rank's heads, ...] to [this rank's tokens, heads, ...]."""
    axis = batch.mesh.context
    if axis.size == 1:
        return Pending.ready(x)
    arriving = axis.start_all_to_all(batch.in_rank_order(x), "heads for tokens")
    return arriving.then(lambda parts: parts.unflatten(0, (axis.size, -1)).transpose(0, 1).flatten(1, 2))


def own_heads(values: Tensor, batch: TokenBatch) -> Tensor:
    """Of a parameter that is [heads, ...], the heads that `to_heads` gives this rank."""
    axis = batch.mesh.context
    return values if axis.size == 1 else _by_rank(values, 0, axis.size)[axis.rank]


def _by_rank(x: Tensor, dim: int, ranks: int) -> Tensor:
    """Splits the heads into [ranks, heads of a rank]. Shared heads, such as keys', are repeated until they divide."""
    sizes = [*x.shape[: dim + 1], ranks // math.gcd(x.shape[dim], ranks), *x.shape[dim + 1 :]]
    return x.unsqueeze(dim + 1).expand(sizes).flatten(dim, dim + 1).unflatten(dim, (ranks, -1))
