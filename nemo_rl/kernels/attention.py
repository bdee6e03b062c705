"""Attention under a `KeyMask`. Queries are [rows, heads, dim]; keys and values are [keys, kv heads, dim]."""

import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels import backend
from nemo_rl.kernels.key_mask import KeyMask


def attend(query: Tensor, key: Tensor, value: Tensor, mask: KeyMask) -> Tensor:
    if not backend.is_fused("attention", query.device):
        return attend_reference(query, key, value, mask)

    from nemo_rl.kernels.attention_triton import attend_fused

    return attend_fused(query, key, value, mask)


def attend_reference(query: Tensor, key: Tensor, value: Tensor, mask: KeyMask) -> Tensor:
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, mask.dense(), enable_gqa=True)[0].transpose(0, 1)
