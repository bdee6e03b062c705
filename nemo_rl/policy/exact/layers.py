"""The decoder's layers in exact mode. Each has the parameters of the ordinary layer, under the same names."""

from functools import partial

import torch
from torch import Tensor, nn

from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.kernels.swiglu import swiglu
from nemo_rl.models.architecture import Architecture, Experts, GroupedAttention
from nemo_rl.planning.context import CpComm, cp_comm_in
from nemo_rl.policy.exact import kernels
from nemo_rl.policy.exact.gradients import ExactProduct, differentiable
from nemo_rl.policy.exact.sequences import Sequences
from nemo_rl.policy.layers.decoder import DecoderLayer, LayerBuilder
from nemo_rl.policy.layers.grouped_attention import GroupedAttentionLayer
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.mlp import Mlp
from nemo_rl.policy.layers.moe import MoELayer
from nemo_rl.policy.layers.moe_experts import GroupedExperts
from nemo_rl.policy.layers.tokens import TokenBatch


class ExactDecoderLayer(DecoderLayer):
    def __init__(self, builder: LayerBuilder, layer: int) -> None:
        super().__init__(builder, layer)
        model, mesh = builder.model, builder.mesh
        hidden, experts = model.hidden_size, model.experts_in(layer)
        assert isinstance(model.attention, GroupedAttention) and mesh.tensor.size == mesh.expert_tensor.size == 1
        self.attention_norm = ExactNorm(hidden, model.norm_eps, of_sum=layer > 0)
        self.self_attn = ExactAttention(model.attention, model, layer, mesh, cp_comm_in(builder.config, model, layer))
        self.mlp_norm = ExactNorm(hidden, model.norm_eps, of_sum=True)
        if experts:
            self.mlp = ExactMoE(experts, hidden, layer, builder.config, mesh)
        else:
            self.mlp = ExactMlp(hidden, model.mlp_size, mesh)


class ExactNorm(nn.RMSNorm):
    def __init__(self, size: int, eps: float, of_sum: bool) -> None:
        """`of_sum`: its input has just had a residual added, for which vLLM has another kernel."""
        super().__init__(size, eps)
        self._kernel = partial(kernels.norm_of_sum if of_sum else kernels.norm, eps=eps)

    def forward(self, x: Tensor) -> Tensor:
        return differentiable(partial(self._kernel, x, self.weight), partial(super().forward, x))


class ExactLinear(Linear):
    @classmethod
    def like(cls, ordinary: Linear) -> "ExactLinear":
        outputs, inputs = ordinary.weight.shape
        return cls(inputs, outputs, bias=ordinary.bias is not None)

    def forward(self, x: Tensor, ends: Tensor | None = None, router_weights: Tensor | None = None) -> Tensor:
        return ExactProduct.apply(x, self.weight, self.bias)


class ExactAttention(GroupedAttentionLayer):
    def __init__(self, shape: GroupedAttention, model: Architecture, layer: int, mesh: Mesh, comm: CpComm) -> None:
        super().__init__(shape, model, layer, mesh, comm)
        self._model = model
        self.qkv_proj = ExactLinear.like(self.qkv_proj)
        self.o_proj = ExactLinear.like(self.o_proj)

    def _norm(self, model: Architecture, heads: int) -> nn.Module:
        return ExactNorm(self.shape.head_dim, model.norm_eps, of_sum=False) if self.shape.qk_norm else nn.Identity()

    def _rotate(self, x: Tensor, batch: TokenBatch) -> Tensor:
        exact = partial(kernels.rotate, x, Sequences.of(batch).positions, self._model.rope, self._model.context)
        return differentiable(exact, partial(super()._rotate, x, batch))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, batch: TokenBatch) -> Tensor:
        def exact() -> Tensor:
            return kernels.attend(query, batch.all_keys(key), batch.all_keys(value), Sequences.of(batch))

        return differentiable(exact, partial(super()._attend, query, key, value, batch))


class ExactMlp(Mlp):
    def __init__(self, hidden: int, size: int, mesh: Mesh) -> None:
        super().__init__(hidden, size, mesh)
        self.gate_up_proj = ExactLinear.like(self.gate_up_proj)
        self.down_proj = ExactLinear.like(self.down_proj)

    def forward(self, x: Tensor, batch: TokenBatch) -> Tensor:
        gate_up = self.gate_up_proj(x)
        return self.down_proj(differentiable(partial(kernels.swiglu, gate_up), partial(swiglu, gate_up)))


class ExactMoE(MoELayer):
    def __init__(self, shape: Experts, hidden: int, layer: int, config: MegatronConfig, mesh: Mesh) -> None:
        super().__init__(shape, hidden, layer, config, mesh)
        self.shared_experts = ExactMlp(hidden, shape.shared_size, mesh) if shape.shared_size else None

    def forward(self, x: Tensor, batch: TokenBatch) -> Tensor:
        gate, shape = self.gate, self.gate.shape
        with torch.no_grad():
            bias = None if shape.softmax else gate.e_score_correction_bias
            choices, weights = kernels.route(x, gate.weight, bias, shape)

        def ordinary() -> Tensor:
            own = gate.weights_of(choices, gate.scores(gate.logits(x)))
            return self.dispatch(x, choices, own, self.experts, batch)

        out = differentiable(partial(self._routed, x, choices, weights, batch), ordinary)
        return out + self.shared_experts(x, batch) if self.shared_experts else out

    def _routed(self, x: Tensor, choices: Tensor, weights: Tensor, batch: TokenBatch) -> Tensor:
        """Each (token, expert) pair travels as a token of its own, so that no dispatcher adds anything up."""
        pairs = x.repeat_interleave(choices.shape[1], 0), choices.view(-1, 1), weights.view(-1, 1)
        outputs = self.dispatch(*pairs, _ExactExperts(self.experts), batch)
        return kernels.sum_of_experts(outputs.unflatten(0, choices.shape)).mul_(self.gate.shape.scale)


class _ExactExperts:
    row_multiple = 1

    def __init__(self, experts: GroupedExperts) -> None:
        self._matrices = experts.gate_up_proj.weight, experts.down_proj.weight

    def __call__(self, x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        if not len(x):  # no token has chosen an expert of this rank
            return x
        choices = torch.repeat_interleave(counts, output_size=len(x))[:, None]
        return kernels.experts(x, *self._matrices, weights, choices)
