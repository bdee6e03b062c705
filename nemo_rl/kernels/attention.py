"""Attention under a mask. Queries are [tokens, heads, dim]; keys and values are [keys, kv heads, dim].

`factor` multiplies the usual softmax scale. `sinks` is [heads]: an attention sink is one more key, whose value is 0.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels import backend
from nemo_rl.kernels.key_mask import Mask


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, factor: float = 1, sinks: Tensor | None = None
) -> Tensor:
    if not backend.is_fused("attention", query.device):
        return attend_reference(query, key, value, mask, factor, sinks)

    from nemo_rl.kernels.attention_triton import attend_fused

    return attend_fused(query, key, value, mask, factor, sinks)


def attend_reference(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, factor: float = 1, sinks: Tensor | None = None
) -> Tensor:
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    seen = mask.dense()
    scale = factor * query.shape[3] ** -0.5
    if sinks is not None:
        key, value = (F.pad(tensor, (0, 0, 0, 1)) for tensor in (key, value))
        scores = torch.where(seen, 0, -torch.inf).to(query.dtype).expand(len(sinks), -1, -1)
        seen = torch.cat([scores, sinks[:, None, None].expand(-1, len(seen), 1)], 2)
    return F.scaled_dot_product_attention(query, key, value, seen, scale=scale, enable_gqa=True)[0].transpose(0, 1)
