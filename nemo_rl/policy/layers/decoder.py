"""A decoder layer, and the multi-token prediction layer that wraps one."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from nemo_rl.config.schema.megatron import Block, MegatronConfig
from nemo_rl.models.architecture import Architecture, GroupedAttention
from nemo_rl.policy.layers.delta_net import DeltaNetLayer
from nemo_rl.policy.layers.grouped_attention import GroupedAttentionLayer
from nemo_rl.policy.layers.latent_attention import LatentAttentionLayer
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.mlp import Mlp, MoELayer
from nemo_rl.policy.layers.norms import norm_of
from nemo_rl.policy.layers.tokens import TokenBatch


@dataclass(frozen=True)
class Blueprint:
    model: Architecture
    config: MegatronConfig
    mesh: Mesh
    dtype: torch.dtype
    device: torch.device

    def norm(self) -> nn.Module:
        return norm_of(self.model, self.model.hidden_size)

    def build[Module: nn.Module](self, make: Callable[..., Module], *args: Any) -> Module:
        """With memory that is not initialised: every value comes from the weight table's loader."""
        previous = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            with torch.device("meta"):
                module = make(*args)
        finally:
            torch.set_default_dtype(previous)
        return module.to_empty(device=self.device)


class DecoderLayer(nn.Module):
    def __init__(self, blueprint: Blueprint, layer: int) -> None:
        super().__init__()
        model, config, mesh = blueprint.model, blueprint.config, blueprint.mesh
        hidden, experts = model.hidden_size, model.experts_in(layer)
        self.layer_number = layer + 1  # as Megatron counts
        self.attention_norm, self.self_attn = blueprint.norm(), _attention(blueprint, layer)
        self.mlp_norm, self._post_norm = blueprint.norm(), model.post_norm
        self.mlp = MoELayer(experts, hidden, layer, config, mesh) if experts else Mlp(hidden, model.mlp_size, mesh)

        self._mlp_kind: Block = "moe" if experts else "mlp"
        self._config = config

    def forward(self, hidden_states: Tensor, packed_seq_params: TokenBatch, **unused: Any) -> tuple[Tensor, None]:
        """Megatron's block passes [rows, 1, hidden], and hands on whatever it was given as `packed_seq_params`."""
        return self.transform(hidden_states[:, 0], packed_seq_params)[:, None], None

    def transform(self, x: Tensor, rows: TokenBatch) -> Tensor:
        return self._run("layer", self._layer, x, rows)

    def _layer(self, x: Tensor, rows: TokenBatch) -> Tensor:
        x = x + self._run("core_attn", partial(self._block, self.self_attn, self.attention_norm, rows), x)
        return x + self._run(self._mlp_kind, partial(self._block, self.mlp, self.mlp_norm, rows), x)

    def _block(self, block: nn.Module, norm: nn.Module, rows: TokenBatch, x: Tensor) -> Tensor:
        out: Tensor = norm(block(x, rows)) if self._post_norm else block(norm(x), rows)
        return out

    def _run(self, part: Block, function: Callable[..., Tensor], *args: Any) -> Tensor:
        with saved_tensors_hooks(_to_host, _from_host) if self._config.offloads(part) else nullcontext():
            if self._config.recomputes(part) and torch.is_grad_enabled():
                return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)
            return function(*args)


def _attention(blueprint: Blueprint, layer: int) -> nn.Module:
    model, mesh = blueprint.model, blueprint.mesh
    if delta_net := model.delta_net_in(layer):
        return DeltaNetLayer(delta_net, model.hidden_size, model.norm_eps, mesh)
    if isinstance(model.attention, GroupedAttention):
        return GroupedAttentionLayer(model.attention, model, layer, mesh)
    return LatentAttentionLayer(
        model.attention, model.hidden_size, layer, mesh, blueprint.config.sparse_attention_kernel
    )


def _to_host(saved: Tensor) -> tuple[Tensor, torch.device]:
    """Weights are saved too, and stay where they are."""
    is_weight = isinstance(saved, nn.Parameter) or isinstance(saved._base, nn.Parameter)
    return saved.detach() if is_weight else saved.detach().to("cpu"), saved.device


def _from_host(packed: tuple[Tensor, torch.device]) -> Tensor:
    return packed[0].to(packed[1])


class MtpLayer(DecoderLayer):
    """From a row's final state and the next token, the state that predicts the token after that."""

    def __init__(self, blueprint: Blueprint, layer: int) -> None:
        super().__init__(blueprint, layer)
        hidden, eps = blueprint.model.hidden_size, blueprint.model.norm_eps
        self.enorm, self.hnorm, self.final_layernorm = (nn.RMSNorm(hidden, eps) for _ in range(3))
        self.eh_proj = nn.Linear(2 * hidden, hidden, bias=False)

    def predict(self, hidden: Tensor, next_embedding: Tensor, rows: TokenBatch) -> Tensor:
        joined = self.eh_proj(torch.cat([self.enorm(next_embedding), self.hnorm(hidden)], 1))
        out: Tensor = self.final_layernorm(self.transform(joined, rows))
        return out
