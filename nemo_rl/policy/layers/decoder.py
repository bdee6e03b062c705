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
from nemo_rl.models.architecture import Architecture, DeltaNet, GroupedAttention, KimiDelta, Mamba
from nemo_rl.models.model import Model
from nemo_rl.models.quantised import Quantisation
from nemo_rl.models.table import Weight
from nemo_rl.planning.context import cp_comm_in
from nemo_rl.policy.layers.activation_offloading import offloaded
from nemo_rl.policy.layers.delta_net import DeltaNetLayer
from nemo_rl.policy.layers.grouped_attention import GroupedAttentionLayer
from nemo_rl.policy.layers.hyper_connections import HyperConnection
from nemo_rl.policy.layers.kimi_delta import KimiDeltaLayer
from nemo_rl.policy.layers.latent_attention import LatentAttentionLayer
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mamba import MambaLayer
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.mlp import Mlp
from nemo_rl.policy.layers.moe import MoELayer
from nemo_rl.policy.layers.norms import norm_of
from nemo_rl.policy.layers.quantised_weight import QuantisedWeight
from nemo_rl.policy.layers.tokens import TokenBatch

_Function = Callable[[Tensor, TokenBatch], Tensor]
_LINEAR_ATTENTION: dict[type, Callable[..., nn.Module]] = {
    DeltaNet: DeltaNetLayer,
    KimiDelta: KimiDeltaLayer,
    Mamba: MambaLayer,
}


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
    """Between two layers, a token has its `streams` hidden states side by side."""

    def __init__(self, builder: LayerBuilder, layer: int) -> None:
        super().__init__()
        model = builder.model
        self.layer_number = layer + 1  # Megatron counts from 1
        self._mlp_kind: Block = "moe" if model.experts_in(layer) else "mlp"
        self._builder = builder
        # Engines round this to the model's precision.
        self._input_scale = torch.tensor(
            1 if layer else model.embedding_scale, dtype=builder.dtype, device="cpu"
        ).item()
        if model.has_attention(layer):
            self.attention_streams, self.attention_norm = _streams(model), _norm(builder, "input")
            self.self_attn = _attention(builder, layer)
            self.attention_output_norm = _norm(builder, "output")
        if model.has_mlp(layer):
            self.mlp_streams, self.mlp_norm = _streams(model), _norm(builder, "input")
            self.mlp = _mlp(builder, layer)
            self.mlp_output_norm = _norm(builder, "output")

    def forward(self, hidden_states: Tensor, packed_seq_params: TokenBatch, **unused: Any) -> tuple[Tensor, None]:
        """Megatron's block passes [tokens, 1, hidden], and hands on whatever it was given as `packed_seq_params`."""
        return self.transform(hidden_states[:, 0], packed_seq_params)[:, None], None

    def transform(self, x: Tensor, batch: TokenBatch) -> Tensor:
        return self._run("layer", self._layer, x, batch)

    def _layer(self, x: Tensor, batch: TokenBatch) -> Tensor:
        model, layer = self._builder.model, self.layer_number - 1
        x = x if self._input_scale == 1 else x * self._input_scale
        x = x.repeat(1, model.streams) if model.streams > 1 and layer == 0 else x
        if model.has_attention(layer):
            x = self._residual("core_attn", self.attention_streams, self._attention, x, batch)
        if model.has_mlp(layer):
            x = self._residual(self._mlp_kind, self.mlp_streams, self._mlp, x, batch)
        is_last = layer == model.num_layers - 1
        return x.unflatten(1, (model.streams, -1)).mean(1) if model.streams > 1 and is_last else x

    def _attention(self, x: Tensor, batch: TokenBatch) -> Tensor:
        return self.attention_output_norm(self.self_attn(self.attention_norm(x), batch))

    def _mlp(self, x: Tensor, batch: TokenBatch) -> Tensor:
        return self.mlp_output_norm(self.mlp(self.mlp_norm(x), batch))

    def _residual(
        self, part: Block, streams: HyperConnection | None, block: _Function, x: Tensor, batch: TokenBatch
    ) -> Tensor:
        return self._run(part, partial(streams, block), x, batch) if streams else x + self._run(part, block, x, batch)

    def _run(self, part: Block, function: _Function, x: Tensor, batch: TokenBatch) -> Tensor:
        """Runs a block with the activation offloading and recomputation that the config gives it."""
        config = self._builder.config
        with offloaded(batch) if config.offloads(part) else nullcontext():
            if config.recomputes(part) and torch.is_grad_enabled():
                return checkpoint(function, x, batch, use_reentrant=False, preserve_rng_state=False)
            return function(x, batch)


def _streams(model: Architecture) -> HyperConnection | None:
    shape = model.hyper_connections
    return HyperConnection(shape, model.hidden_size, model.norm_eps) if shape else None


def _norm(builder: LayerBuilder, side: str) -> nn.Module:
    return builder.norm() if builder.model.norms in (side, "both") else nn.Identity()


def _mlp(builder: LayerBuilder, layer: int) -> nn.Module:
    model, mesh = builder.model, builder.mesh
    if experts := model.experts_in(layer):
        return MoELayer(experts, model.hidden_size, layer, builder.config, mesh)
    return Mlp(model.hidden_size, model.mlp_size, mesh, model.activation)


def _attention(builder: LayerBuilder, layer: int) -> nn.Module:
    model, mesh = builder.model, builder.mesh
    if recurrent := model.linear_attention_in(layer):
        return _LINEAR_ATTENTION[type(recurrent)](recurrent, model.hidden_size, model.norm_eps, mesh)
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
