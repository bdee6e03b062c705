"""The gated delta rule (Gated DeltaNet) over packed sequences, each with its own initial state.

For each token the state decays, is corrected towards giving `value` for `key`, and is then read with `query`.
Queries and keys are [tokens, heads, key dim], and not yet normalised. Values are [tokens, heads, value dim],
`log_decay` and `beta` are [tokens, heads], and `states` is [sequences, heads, key dim, value dim] in float32.
"""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from nemo_rl.kernels import backend

_CHUNK = 64


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, lengths: list[int]
) -> tuple[Tensor, Tensor]:
    """Returns the outputs, and each sequence's final state. No sequence may be empty."""
    if query.dtype == torch.float32 or not backend.is_fused("attention", query.device):  # fla would round it to TF32
        return delta_rule_reference(query, key, value, log_decay, beta, states, lengths)

    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    bounds = torch.tensor(list(accumulate(lengths, initial=0)))
    out, last = chunk_gated_delta_rule(
        *(tensor[None] for tensor in (query, key, value, log_decay, beta)),
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=bounds.pin_memory().to(query.device, non_blocking=True),
        cu_seqlens_cpu=bounds,
    )
    return out[0], last


def delta_rule_reference(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, lengths: list[int]
) -> tuple[Tensor, Tensor]:
    inputs = (query, key, value, log_decay[..., None], beta[..., None])
    q, k, *rest = (tensor.to(states.dtype).transpose(0, 1) for tensor in inputs)  # [heads, tokens, dim]
    q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    by_head = (q * q.shape[2] ** -0.5, k, *rest)
    outputs, last = [], []
    for state, (first, stop) in zip(states, pairwise(accumulate(lengths, initial=0)), strict=True):
        for start in range(first, stop, _CHUNK):
            out, state = _chunk(state, *(tensor[:, start : min(start + _CHUNK, stop)] for tensor in by_head))
            outputs.append(out)
        last.append(state)
    return torch.cat(outputs, 1).transpose(0, 1).to(value.dtype), torch.stack(last)


def _chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """A token's correction depends on the earlier ones linearly, so one triangular system gives a chunk's."""
    total = log_decay.cumsum(1)
    since_start, between = total.exp(), (total - total.mT).tril().exp().tril()
    errors = beta * (v - since_start * (k @ state))
    corrections = torch.linalg.solve_triangular(beta * (k @ k.mT) * between, errors, upper=False, unitriangular=True)
    out = since_start * (q @ state) + (q @ k.mT * between) @ corrections
    return out, since_start[:, -1:] * state + (k * (total[:, -1:] - total).exp()).mT @ corrections
