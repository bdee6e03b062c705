"""RoPE on [tokens, heads, dim], from column `start` on. `cos` and `sin` are [tokens, 1, pairs], in float32.

The other columns are copied. The result has the pairs in two halves: queries and keys only need to agree.
"""

import torch
from torch import Tensor

from nemo_rl.kernels import backend


def rotate(x: Tensor, cos: Tensor, sin: Tensor, start: int, interleaved: bool) -> Tensor:
    if not backend.is_fused("rotation", x.device):
        return rotate_reference(x, cos, sin, start, interleaved)

    from nemo_rl.kernels.rotation_triton import rotate_fused

    return rotate_fused(x, cos, sin, start, interleaved)


def rotate_reference(x: Tensor, cos: Tensor, sin: Tensor, start: int, interleaved: bool) -> Tensor:
    before, rotary, after = x.split([start, 2 * cos.shape[2], x.shape[2] - start - 2 * cos.shape[2]], 2)
    a, b = (rotary[..., 0::2], rotary[..., 1::2]) if interleaved else rotary.chunk(2, 2)
    return torch.cat([before, (a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype), after], 2)
