"""Causal attention of this context rank's tokens to the keys of all context ranks."""

import torch
from torch import Tensor

from nemo_rl.kernels.attention import attend
from nemo_rl.planning.context import CpComm
from nemo_rl.policy.layers.tokens import TokenBatch


def attend_in_context(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    batch: TokenBatch,
    comm: CpComm,
    window: int = 0,
    factor: float = 1,
    sinks: Tensor | None = None,
) -> Tensor:
    """As `attend`, but the keys and values are those of this rank's tokens."""
    if batch.mesh.context.size > 1:
        key, value = batch.all_keys(torch.cat([key, value], 2)).split([key.shape[2], value.shape[2]], 2)
    return attend(query, key, value, batch.mask(window), factor, sinks)
