"""The gated delta rule (Gated DeltaNet and KDA) over packed sequences, each with its own initial state.

For each token the state decays, is corrected towards giving `value` for `key`, and is then read with `query`.
Queries and keys are [tokens, heads, key dim], and not yet normalised. Values are [tokens, heads, value dim], `beta` is
[tokens, heads], and `states` is [sequences, heads, key dim, value dim] in float32. `log_decay` has the shape of `beta`,
or in Kimi Delta Attention (KDA) that of the keys.
"""

from functools import partial

import torch
from torch import Tensor

from nemo_rl.kernels import backend
from nemo_rl.kernels.chunks import CHUNK, bounds_of, by_chunks, in_fla


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, lengths: list[int]
) -> tuple[Tensor, Tensor]:
    """Returns the outputs, and each sequence's final state. No sequence may be empty."""
    if query.dtype == torch.float32 or not backend.is_fused("attention", query.device):  # fla would round it to TF32
        return delta_rule_reference(query, key, value, log_decay, beta, states, lengths)

    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda
    from fla.ops.utils.index import prepare_chunk_indices

    run = partial(in_fla, inputs=(query, key, value, log_decay, beta), states=states, lengths=lengths)
    if log_decay.dim() == 3:
        return run(chunk_kda, use_qk_l2norm_in_kernel=True)
    # The kernel would list the chunks itself, and make the host wait for their copy.
    chunks = prepare_chunk_indices(bounds_of(lengths), CHUNK).pin_memory().to(query.device, non_blocking=True)
    return run(chunk_gated_delta_rule, use_qk_l2norm_in_kernel=True, chunk_indices=chunks)


def delta_rule_reference(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, lengths: list[int]
) -> tuple[Tensor, Tensor]:
    q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (query.to(states), key.to(states)))
    inputs = q * q.shape[2] ** -0.5, k, value, torch.atleast_3d(log_decay), beta[..., None]
    out, last = by_chunks(_chunk, inputs, states, lengths)
    return out.to(value.dtype), last


def _chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """A token's correction depends on the earlier ones linearly, so one triangular system gives a chunk's."""
    total = log_decay.cumsum(1)
    since_start, between = total.exp(), (total.mT[..., None] - total.mT[:, :, None]).tril().exp().tril()
    of_keys, of_queries = (torch.einsum("hid,hjd,hdij->hij", x, k, between) for x in (k, q))
    errors = beta * (v - (k * since_start) @ state)
    corrections = torch.linalg.solve_triangular(beta * of_keys, errors, upper=False, unitriangular=True)
    out = (q * since_start) @ state + of_queries @ corrections
    return out, since_start[:, -1:].mT * state + (k * (total[:, -1:] - total).exp()).mT @ corrections
