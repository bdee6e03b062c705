"""Mamba-2's scan over packed sequences, each with its own initial state.

For each token the state decays, gains the outer product of `key` and `value`, and is then read with `query`. The shapes
are those of kernels/delta_rule.py.
"""

import torch
from torch import Tensor

from nemo_rl.kernels import backend
from nemo_rl.kernels.chunks import by_chunks, in_fla


def state_space(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, states: Tensor, lengths: list[int]
) -> tuple[Tensor, Tensor]:
    """Returns the outputs, and each sequence's final state. No sequence may be empty."""
    if query.dtype == torch.float32 or not backend.is_fused("attention", query.device):  # fla would round it to TF32
        return state_space_reference(query, key, value, log_decay, states, lengths)

    from fla.ops.simple_gla import chunk_simple_gla

    return in_fla(chunk_simple_gla, (query, key, value, log_decay), states, lengths, scale=1.0)


def state_space_reference(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, states: Tensor, lengths: list[int]
) -> tuple[Tensor, Tensor]:
    out, last = by_chunks(_chunk, (query, key, value, log_decay[..., None]), states, lengths)
    return out.to(value.dtype), last


def _chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    total = log_decay.cumsum(1)
    out = total.exp() * (q @ state) + (q @ k.mT * (total - total.mT).tril().exp().tril()) @ v
    return out, total[:, -1:].exp() * state + (k * (total[:, -1:] - total).exp()).mT @ v
