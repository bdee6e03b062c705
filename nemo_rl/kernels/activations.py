"""An MLP's activation. Its input is [tokens, size], or the gate beside that. `weights` is [tokens, 1] in float32."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels.swiglu import swiglu


def activate(
    x: Tensor, kind: Literal["swiglu", "geglu", "relu2"], limit: float | None, weights: Tensor | None = None
) -> Tensor:
    """With a `limit`, the gate is clamped from above, and what it gates from both sides."""
    if limit is not None:
        gate, up = x.chunk(2, 1)
        x = torch.cat([gate.clamp(max=limit), up.clamp(-limit, limit)], 1)
    if kind == "swiglu":
        return swiglu(x, weights)
    if kind == "geglu":
        gate, up = x.chunk(2, 1)
        out = F.gelu(gate, approximate="tanh") * up
    else:
        out = x.relu().square()
    return out if weights is None else out * weights.to(out.dtype)
