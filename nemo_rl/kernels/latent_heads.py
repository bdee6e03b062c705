"""MLA's keys and values for each head. All heads share the rotary part of the key."""

import torch
from torch import Tensor

from nemo_rl.kernels import backend


def keys_and_values(expanded: Tensor, k_rope: Tensor, nope: int) -> tuple[Tensor, Tensor]:
    """`expanded` is [tokens, heads, nope + value], and `k_rope` is [tokens, rope]."""
    if not k_rope.shape[1]:
        return expanded[..., :nope], expanded[..., nope:]
    if not backend.is_fused("attention", expanded.device):
        return keys_and_values_reference(expanded, k_rope, nope)

    from nemo_rl.kernels.latent_heads_triton import keys_and_values_fused

    return keys_and_values_fused(expanded, k_rope, nope)


def keys_and_values_reference(expanded: Tensor, k_rope: Tensor, nope: int) -> tuple[Tensor, Tensor]:
    k_nope, value = expanded.split([nope, expanded.shape[2] - nope], 2)
    return torch.cat([k_nope, k_rope[:, None].expand(-1, expanded.shape[1], -1)], 2), value
