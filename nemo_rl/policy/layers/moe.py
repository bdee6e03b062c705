"""The mixture-of-experts (MoE) layer."""

from torch import Tensor, nn

from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.models.architecture import Experts
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.mlp import Mlp
from nemo_rl.policy.layers.moe_dispatch import choose_dispatcher
from nemo_rl.policy.layers.moe_experts import experts_of
from nemo_rl.policy.layers.moe_router import MoERouter
from nemo_rl.policy.layers.tokens import TokenBatch


class MoELayer(nn.Module):
    def __init__(self, shape: Experts, hidden: int, layer: int, config: MegatronConfig, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.dispatch = choose_dispatcher(config, mesh)
        self.gate = MoERouter(shape, hidden, layer, config)
        self.experts = experts_of(shape, hidden, mesh)
        self.shared_experts = Mlp(hidden, shape.shared_size, mesh) if shape.shared_size else None
        self.shared_expert_gate = Linear(hidden, 1) if shape.gated_shared else None

    def forward(self, x: Tensor, batch: TokenBatch) -> Tensor:
        # The shared expert runs first, to keep the device busy while the router's small kernels are launched.
        shared = self.shared_experts(x, batch) if self.shared_experts else None
        if self.shared_expert_gate:
            shared = shared * self.shared_expert_gate(x).sigmoid()
        choices, weights = self.gate(x, batch)
        out: Tensor = self.dispatch(x, choices, weights, self.experts, self.experts.count, self.mesh)
        return out if shared is None else out + shared
