"""The mixture-of-experts (MoE) layer."""

from torch import Tensor, nn

from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.models.architecture import Experts
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.mlp import Mlp
from nemo_rl.policy.layers.moe_dispatch import Dispatcher, combined
from nemo_rl.policy.layers.moe_experts import experts_of
from nemo_rl.policy.layers.moe_router import MoERouter
from nemo_rl.policy.layers.tokens import TokenBatch


class MoELayer(nn.Module):
    def __init__(self, shape: Experts, hidden: int, layer: int, config: MegatronConfig, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.dispatch = Dispatcher(shape, config, mesh)
        self.gate = MoERouter(shape, hidden, layer, config)
        self.experts = experts_of(shape, hidden, mesh)
        self.shared_experts = Mlp(hidden, shape.shared_size, mesh, shape.activation) if shape.shared_size else None
        self.shared_expert_gate = Linear(hidden, 1) if shape.gated_shared else None
        self.fc1_latent_proj = Linear(hidden, shape.latent_size) if shape.latent_size else nn.Identity()
        self.fc2_latent_proj = Linear(shape.latent_size, hidden) if shape.latent_size else nn.Identity()

    def forward(self, x: Tensor, batch: TokenBatch) -> Tensor:
        """Half of the shared expert hides the first chunk's dispatch, and the other half the last chunk's combine."""
        shared, is_local = self.shared_experts, self.mesh.moe.size == 1
        # With nothing to hide, it keeps the device busy while the router's small kernels are launched.
        units = shared.activate(x) if shared and is_local else None
        choices, weights = self.gate(x, batch)
        arriving = self.dispatch.start(self.fc1_latent_proj(x), choices, weights, batch, self.gate.column)
        units = shared.activate(x) if shared and not is_local else units
        leaving = [chunk(self.experts) for chunk in arriving]
        if shared is None or units is None:
            return self.fc2_latent_proj(combined(leaving))
        out = shared.project(units)
        out = out * self.shared_expert_gate(x).sigmoid() if self.shared_expert_gate else out
        return out + self.fc2_latent_proj(combined(leaving))
