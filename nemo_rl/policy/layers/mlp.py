"""The gated MLP, dense and as a mixture of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.models.architecture import Experts
from nemo_rl.policy.layers.dispatch import choose_dispatcher
from nemo_rl.policy.layers.mesh import Mesh


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


class Mlp(nn.Module):
    def __init__(self, hidden: int, size: int, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.gate_up_proj = nn.Linear(hidden, 2 * size // mesh.tensor.size, bias=False)
        self.down_proj = nn.Linear(size // mesh.tensor.size, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.mesh.tensor.scatter_sum(self.down_proj(swiglu(self.gate_up_proj(self.mesh.tensor.gather(x)))))


class Router(nn.Module):
    def __init__(self, shape: Experts, hidden: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.dtype = shape, dtype
        self.weight = nn.Parameter(torch.empty(shape.count, hidden))
        self.e_score_correction_bias = nn.Parameter(torch.empty(shape.count, dtype=torch.float32))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts and their weights. The bias only selects."""
        scores = F.linear(x.to(self.dtype), self.weight.to(self.dtype)).sigmoid()
        choices = (scores + self.e_score_correction_bias).topk(self.shape.per_token).indices
        weights = scores.gather(1, choices)
        if self.shape.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return choices, (weights * self.shape.scale).float()


class GroupedLinear(nn.Module):
    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs))

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        return torch._grouped_mm(x, self.weight.transpose(1, 2), ends)


class GroupedExperts(nn.Module):
    """This rank's experts, or under expert tensor parallelism, its part of each."""

    def __init__(self, shape: Experts, hidden: int, mesh: Mesh) -> None:
        super().__init__()
        self.count, size = shape.count // mesh.expert.size, shape.size // mesh.expert_tensor.size
        self.gate_up_proj = GroupedLinear(self.count, hidden, 2 * size)
        self.down_proj = GroupedLinear(self.count, size, hidden)

    def forward(self, x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Rows are sorted by expert. The weight goes on the activation, which is narrower than the output."""
        ends = counts.cumsum(0, dtype=torch.int32)
        out: Tensor = self.down_proj(swiglu(self.gate_up_proj(x, ends)) * weights.to(x.dtype), ends)
        return out


class Mixture(nn.Module):
    def __init__(self, shape: Experts, hidden: int, config: MegatronConfig, mesh: Mesh) -> None:
        super().__init__()
        self.mesh, self.dispatch = mesh, choose_dispatcher(config, mesh)
        self.gate = Router(shape, hidden, torch.float64 if config.moe_router_dtype == "fp64" else torch.float32)
        self.experts = GroupedExperts(shape, hidden, mesh)
        self.shared_experts = Mlp(hidden, shape.shared_size, mesh)

    def forward(self, x: Tensor) -> Tensor:
        choices, weights = self.gate(x)
        out: Tensor = self.dispatch(x, choices, weights, self.experts, self.experts.count, self.mesh)
        return out + self.shared_experts(x)
