"""The dense MLP, which is also an MoE layer's shared expert."""

from torch import Tensor, nn

from nemo_rl.kernels.activations import activate
from nemo_rl.models.architecture import SWIGLU, Activation
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.tokens import TokenBatch


class Mlp(nn.Module):
    def __init__(self, hidden: int, size: int, mesh: Mesh, activation: Activation = SWIGLU) -> None:
        super().__init__()
        self.mesh, self._activation = mesh, activation
        self.gate_up_proj = Linear(hidden, activation.inputs * size // mesh.tensor.size)
        self.down_proj = Linear(size // mesh.tensor.size, hidden)

    def forward(self, x: Tensor, batch: TokenBatch) -> Tensor:
        return self.project(self.activate(x))

    def activate(self, x: Tensor) -> Tensor:
        return activate(
            self.gate_up_proj(self.mesh.tensor.all_gather(x)), self._activation.kind, self._activation.limit
        )

    def project(self, units: Tensor) -> Tensor:
        return self.mesh.tensor.reduce_scatter(self.down_proj(units))
