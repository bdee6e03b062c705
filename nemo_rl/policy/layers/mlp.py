"""The gated MLP, dense and as a mixture of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.kernels.swiglu import swiglu
from nemo_rl.models.architecture import Experts
from nemo_rl.policy.layers.dispatch import choose_dispatcher
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.router import Router
from nemo_rl.policy.layers.tokens import TokenBatch


class Mlp(nn.Module):
    def __init__(self, hidden: int, size: int, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.gate_up_proj = Linear(hidden, 2 * size // mesh.tensor.size)
        self.down_proj = Linear(size // mesh.tensor.size, hidden)

    def forward(self, x: Tensor, rows: TokenBatch) -> Tensor:
        return self.mesh.tensor.scatter_sum(self.down_proj(swiglu(self.gate_up_proj(self.mesh.tensor.gather(x)))))


class GroupedExperts(nn.Module):
    """This rank's experts, or under expert tensor parallelism, its part of each."""

    def __init__(self, shape: Experts, hidden: int, mesh: Mesh) -> None:
        super().__init__()
        self.count, size = shape.count // mesh.expert.size, shape.size // mesh.expert_tensor.size
        self.gate_up_proj = Linear(hidden, 2 * size, experts=self.count)
        self.down_proj = Linear(size, hidden, experts=self.count)

    def forward(self, x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Rows are sorted by expert. The weight goes on the activation, which is narrower than the output."""
        ends = counts.cumsum(0, dtype=torch.int32)
        out: Tensor = self.down_proj(swiglu(self.gate_up_proj(x, ends), weights), ends)
        return out


class ClampedExperts(GroupedExperts):
    def __init__(self, shape: Experts, hidden: int, mesh: Mesh) -> None:
        super().__init__(shape, hidden, mesh)
        assert shape.clamped
        self._gate, part, parts = shape.clamped, mesh.expert_tensor.rank, mesh.expert_tensor.size
        self.inner, self.outer = (
            nn.ParameterDict({"bias": torch.empty(self.count, size // parts)}) for size in (2 * shape.size, hidden)
        )
        self._other_columns = hidden // parts * part, hidden // parts * (parts - part - 1)

    def forward(self, x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Biases are picked by a product, whose gradient is summed in a fixed order and in float32."""
        ends, limit, row = counts.cumsum(0, dtype=torch.int32), self._gate.limit, torch.arange(len(x), device=x.device)
        is_of_expert = ((row[:, None] >= ends - counts) & (row[:, None] < ends)).to(x.dtype)
        both, weights = self.gate_up_proj(x, ends).addmm(is_of_expert, self.inner["bias"]), weights.to(x.dtype)
        gate, up = both[:, 0::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
        out: Tensor = self.down_proj(gate * (self._gate.sharpness * gate).sigmoid() * (up + 1) * weights, ends)
        return out.addmm(is_of_expert * weights, F.pad(self.outer["bias"], self._other_columns))


class MoELayer(nn.Module):
    def __init__(self, shape: Experts, hidden: int, layer: int, config: MegatronConfig, mesh: Mesh) -> None:
        super().__init__()
        self.mesh, self.dispatch = mesh, choose_dispatcher(config, mesh)
        self.gate = Router(shape, hidden, layer, torch.float64 if config.moe_router_dtype == "fp64" else torch.float32)
        self.experts = (ClampedExperts if shape.clamped else GroupedExperts)(shape, hidden, mesh)
        self.shared_experts = Mlp(hidden, shape.shared_size, mesh) if shape.shared_size else None
        self.shared_expert_gate = Linear(hidden, 1) if shape.gated_shared else None

    def forward(self, x: Tensor, rows: TokenBatch) -> Tensor:
        # First, to occupy the device while routing's small kernels are launched.
        shared = self.shared_experts(x, rows) if self.shared_experts else None
        if self.shared_expert_gate:
            shared = shared * self.shared_expert_gate(x).sigmoid()
        choices, weights = self.gate(x, rows)
        out: Tensor = self.dispatch(x, choices, weights, self.experts, self.experts.count, self.mesh)
        return out if shared is None else out + shared
