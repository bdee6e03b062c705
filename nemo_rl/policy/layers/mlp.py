"""The dense SwiGLU MLP, which is also an MoE layer's shared expert."""

from torch import Tensor, nn

from nemo_rl.kernels.swiglu import swiglu
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.tokens import TokenBatch


class Mlp(nn.Module):
    def __init__(self, hidden: int, size: int, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.gate_up_proj = Linear(hidden, 2 * size // mesh.tensor.size)
        self.down_proj = Linear(size // mesh.tensor.size, hidden)

    def forward(self, x: Tensor, batch: TokenBatch) -> Tensor:
        return self.project(self.activate(x))

    def activate(self, x: Tensor) -> Tensor:
        return swiglu(self.gate_up_proj(self.mesh.tensor.all_gather(x)))

    def project(self, units: Tensor) -> Tensor:
        return self.mesh.tensor.reduce_scatter(self.down_proj(units))
