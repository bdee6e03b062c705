"""Sparse attention on MLA's latents. A token's heads share its selected keys, so the time is linear in length.

`query` is [tokens, heads, latent] and `query_rope` is [tokens, heads, rope]. `latents` is [keys, latent + rope], and
its first part is also the value. `indices` is [tokens, slots]: a token's keys, at least one, padded with -1.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels import backend
from nemo_rl.kernels.key_mask import mark_keys


def attend_gathered(query: Tensor, query_rope: Tensor, latents: Tensor, indices: Tensor, scale: float) -> Tensor:
    """Returns [tokens, heads, latent]."""
    if not backend.is_fused("attention", query.device):
        return attend_gathered_reference(query, query_rope, latents, indices, scale)

    from nemo_rl.kernels.gather_attention_triton import attend_gathered_fused

    if not query_rope.shape[2]:  # the kernel's products need columns, and zeros add nothing to a score
        query_rope, latents = F.pad(query_rope, (0, 16)), F.pad(latents, (0, 16))
    return attend_gathered_fused(query, query_rope, latents, indices, scale)


def attend_gathered_reference(
    query: Tensor, query_rope: Tensor, latents: Tensor, indices: Tensor, scale: float
) -> Tensor:
    scores = torch.cat([query, query_rope], 2) @ latents.T * scale
    weights = scores.masked_fill(~mark_keys(indices, len(latents))[:, None], -torch.inf).softmax(2)
    return weights @ latents[:, : query.shape[2]]
