"""A decoder layer, and the multi-token prediction (MTP) layer that wraps one."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nemo_rl.config.schema.megatron import Block, MegatronConfig
from nemo_rl.models.architecture import Architecture, GroupedAttention
from nemo_rl.models.model import Model
from nemo_rl.models.quantised import Quantisation
from nemo_rl.models.table import Weight
from nemo_rl.planning.context import cp_comm_in
from nemo_rl.policy.layers.activation_offloading import offloaded
from nemo_rl.policy.layers.delta_net import DeltaNetLayer
from nemo_rl.policy.layers.grouped_attention import GroupedAttentionLayer
from nemo_rl.policy.layers.latent_attention import LatentAttentionLayer
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.mlp import Mlp
from nemo_rl.policy.layers.moe import MoELayer
from nemo_rl.policy.layers.norms import norm_of
from nemo_rl.policy.layers.quantised_weight import QuantisedWeight
from nemo_rl.policy.layers.tokens import TokenBatch


@dataclass(frozen=True)
class LayerBuilder:
    """The architecture, config, mesh, dtype and device that every layer is built with."""

    model: Architecture
    config: MegatronConfig
    mesh: Mesh
    dtype: torch.dtype
    device: torch.device
    base: Model | None = None  # says which matrices are held quantised

    def norm(self) -> nn.Module:
        return norm_of(self.model, self.model.hidden_size)

    def build[Module: nn.Module](self, make: Callable[..., Module], *args: Any) -> Module:
        """Builds a module with uninitialised memory, since every value is loaded afterwards."""
        previous = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            with torch.device("meta"):
                module = make(*args)
                if isinstance(module, DecoderLayer) and self.base and self.base.quantisation:
                    _quantise(module, self.base.outline[module.layer_number - 1], self.base.quantisation)
        finally:
            torch.set_default_dtype(previous)
        return module.to_empty(device=self.device)


class DecoderLayer(nn.Module):
    def __init__(self, builder: LayerBuilder, layer: int) -> None:
        super().__init__()
        model, config, mesh = builder.model, builder.config, builder.mesh
        hidden, experts = model.hidden_size, model.experts_in(layer)
        self.layer_number = layer + 1  # Megatron counts from 1
        self.attention_norm = builder.norm()
        self.self_attn = _attention(builder, layer)
        self.mlp_norm = builder.norm()
        self.mlp = MoELayer(experts, hidden, layer, config, mesh) if experts else Mlp(hidden, model.mlp_size, mesh)
        self._mlp_kind: Block = "moe" if experts else "mlp"
        self._builder = builder

    def forward(self, hidden_states: Tensor, packed_seq_params: TokenBatch, **unused: Any) -> tuple[Tensor, None]:
        """Megatron's block passes [tokens, 1, hidden], and hands on whatever it was given as `packed_seq_params`."""
        return self.transform(hidden_states[:, 0], packed_seq_params)[:, None], None

    def transform(self, x: Tensor, batch: TokenBatch) -> Tensor:
        return self._run("layer", self._layer, x, batch)

    def _layer(self, x: Tensor, batch: TokenBatch) -> Tensor:
        x = x + self._run("core_attn", partial(self._block, self.self_attn, self.attention_norm), x, batch)
        return x + self._run(self._mlp_kind, partial(self._block, self.mlp, self.mlp_norm), x, batch)

    def _block(self, block: nn.Module, norm: nn.Module, x: Tensor, batch: TokenBatch) -> Tensor:
        return norm(block(x, batch)) if self._builder.model.post_norm else block(norm(x), batch)

    def _run(
        self, part: Block, function: Callable[[Tensor, TokenBatch], Tensor], x: Tensor, batch: TokenBatch
    ) -> Tensor:
        """Runs a block with the activation offloading and recomputation that the config gives it."""
        config = self._builder.config
        with offloaded(batch) if config.offloads(part) else nullcontext():
            if config.recomputes(part) and torch.is_grad_enabled():
                return checkpoint(function, x, batch, use_reentrant=False, preserve_rng_state=False)
            return function(x, batch)


def _attention(builder: LayerBuilder, layer: int) -> nn.Module:
    model, mesh = builder.model, builder.mesh
    if delta_net := model.delta_net_in(layer):
        return DeltaNetLayer(delta_net, model.hidden_size, model.norm_eps, mesh)
    comm, kernel = cp_comm_in(builder.config, model, layer), builder.config.sparse_attention_kernel
    if isinstance(model.attention, GroupedAttention):
        return GroupedAttentionLayer(model.attention, model, layer, mesh, comm)
    return LatentAttentionLayer(model.attention, model.hidden_size, layer, mesh, kernel, comm)


def _quantise(layer: DecoderLayer, weights: Sequence[Weight], quantisation: Quantisation) -> None:
    """Replaces each parameter that has a quantised matrix, before it has any memory."""
    for parameter in dict.fromkeys(weight.parameter for weight in weights if quantisation.covers(weight)):
        linear = layer.get_submodule(parameter.removesuffix(".weight"))
        fused = [weight for weight in weights if weight.parameter == parameter]
        linear.quantised = QuantisedWeight(layer.get_parameter(parameter), fused, quantisation)
        del linear.weight


class MtpLayer(DecoderLayer):
    """Turns a token's final hidden state and the next token into the state that predicts the token after that."""

    def __init__(self, builder: LayerBuilder, layer: int) -> None:
        super().__init__(builder, layer)
        hidden, eps = builder.model.hidden_size, builder.model.norm_eps
        self.enorm, self.hnorm, self.final_layernorm = (nn.RMSNorm(hidden, eps) for _ in range(3))
        self.eh_proj = Linear(2 * hidden, hidden)

    def predict(self, hidden: Tensor, next_embedding: Tensor, batch: TokenBatch) -> Tensor:
        joined = self.eh_proj(torch.cat([self.enorm(next_embedding), self.hnorm(hidden)], 1))
        return self.final_layernorm(self.transform(joined, batch))
