"""The routed experts of a MoE layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.kernels.activations import activate
from nemo_rl.kernels.fp8 import fp8_product
from nemo_rl.models.architecture import Experts
from nemo_rl.models.fp8 import BLOCK
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Mesh


def experts_of(shape: Experts, hidden: int, mesh: Mesh) -> "GroupedExperts":
    return (ClampedExperts if shape.clamped else GroupedExperts)(shape, shape.latent_size or hidden, mesh)


class GroupedExperts(nn.Module):
    """This rank's experts as grouped GEMMs. Under expert tensor parallelism, it holds a part of each."""

    def __init__(self, shape: Experts, hidden: int, mesh: Mesh) -> None:
        super().__init__()
        self.count, size = shape.count // mesh.expert.size, shape.size // mesh.expert_tensor.size
        self._activation = shape.activation
        self.gate_up_proj = Linear(hidden, shape.activation.inputs * size, experts=self.count)
        self.down_proj = Linear(size, hidden, experts=self.count)

    @property
    def row_multiple(self) -> int:
        """In FP8, a block of rows must belong to one expert."""
        return BLOCK if self.gate_up_proj.product is fp8_product else 1

    def forward(self, x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Tokens are sorted by expert. The router's weights scale the activation, which is narrower than the output."""
        ends = counts.cumsum(0, dtype=torch.int32)
        units = activate(self.gate_up_proj(x, ends), self._activation.kind, self._activation.limit, weights)
        return self.down_proj(units, ends, weights)


class ClampedExperts(GroupedExperts):
    """gpt-oss's experts, which have biases and a clamped SwiGLU."""

    def __init__(self, shape: Experts, hidden: int, mesh: Mesh) -> None:
        super().__init__(shape, hidden, mesh)
        assert shape.clamped
        self._gate = shape.clamped
        part, parts = mesh.expert_tensor.rank, mesh.expert_tensor.size
        self.inner, self.outer = (
            nn.ParameterDict({"bias": torch.empty(self.count, size // parts)}) for size in (2 * shape.size, hidden)
        )
        self._other_columns = hidden // parts * part, hidden // parts * (parts - part - 1)

    def forward(self, x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """A matrix product selects the biases, so their gradient is summed in a fixed order and in float32."""
        ends, limit = counts.cumsum(0, dtype=torch.int32), self._gate.limit
        index = torch.arange(len(x), device=x.device)[:, None]
        is_of_expert = ((index >= ends - counts) & (index < ends)).to(x.dtype)
        both, weights = self.gate_up_proj(x, ends).addmm(is_of_expert, self.inner["bias"]), weights.to(x.dtype)
        gate, up = both[:, 0::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
        out: Tensor = self.down_proj(gate * (self._gate.sharpness * gate).sigmoid() * (up + 1) * weights, ends)
        return out.addmm(is_of_expert * weights, F.pad(self.outer["bias"], self._other_columns))
