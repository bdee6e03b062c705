"""SwiGLU, `silu(gate) * up * weights`. `gate_up` is [tokens, 2 * size], and `weights` is [tokens, 1] in float32."""

import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels import backend


def swiglu(gate_up: Tensor, weights: Tensor | None = None) -> Tensor:
    if not backend.is_fused("swiglu", gate_up.device):
        return swiglu_reference(gate_up, weights)

    from nemo_rl.kernels.swiglu_triton import swiglu_fused

    return swiglu_fused(gate_up, weights)


def swiglu_reference(gate_up: Tensor, weights: Tensor | None = None) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    out = F.silu(gate) * up
    return out if weights is None else out * weights.to(out.dtype)
