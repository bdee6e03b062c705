"""MoE token dispatchers, which take tokens to their experts and back. `choices` and `weights` are [tokens, top-k]."""

from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F
from megatron.core.transformer.moe import fused_a2a
from torch import Tensor

from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.kernels.permutation import Permutation
from nemo_rl.policy.layers.mesh import Mesh


class Compute(Protocol):
    @property
    def row_multiple(self) -> int:
        """Each expert's rows are padded to a multiple of this."""

    def __call__(self, x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Takes tokens sorted by local expert, their weights, and each expert's count."""


Dispatcher = Callable[[Tensor, Tensor, Tensor, Compute, int, Mesh], Tensor]


def choose_dispatcher(config: MegatronConfig, mesh: Mesh) -> Dispatcher:
    if mesh.moe.size == 1:
        return _local
    if config.moe_enable_deepep:
        if not fused_a2a.HAVE_DEEP_EP:
            raise refuse(
                "policy.megatron_cfg.moe_enable_deepep", "DeepEP is not installed.", "Install it, or turn it off."
            )
        return _deep_ep
    return _all_gather if config.moe_token_dispatcher_type == "allgather" else _all_to_all


def _local(x: Tensor, choices: Tensor, weights: Tensor, compute: Compute, local: int, mesh: Mesh) -> Tensor:
    by_expert = Permutation.of(choices, local).aligned(compute.row_multiple)
    return by_expert.unpermute(compute(by_expert.permute(x), by_expert.spread(weights), by_expert.counts))


def _all_to_all(x: Tensor, choices: Tensor, weights: Tensor, compute: Compute, local: int, mesh: Mesh) -> Tensor:
    """Each tensor-parallel part of an expert counts as an expert, so one all-to-all serves both expert axes."""
    axis, parts = mesh.moe, mesh.expert_tensor.size
    ranks = (choices // local * parts)[..., None] + torch.arange(parts, device=x.device)
    outgoing = Permutation.of((ranks * local + (choices % local)[..., None]).flatten(1), axis.size * local)
    counts = torch.stack([outgoing.counts, axis.all_to_all(outgoing.counts)]).view(2, axis.size, local)
    send, receive = counts.sum(2).tolist()

    arrived = axis.all_to_all(outgoing.permute(x), send, receive)
    arrived_weights = axis.all_to_all(weights.reshape(-1, 1)[outgoing.order // parts], send, receive)
    experts = torch.arange(local, device=x.device).repeat(axis.size)
    arrived_choices = experts.repeat_interleave(counts[1].flatten(), output_size=len(arrived))[:, None]
    out = _local(arrived, arrived_choices, arrived_weights, compute, local, mesh)
    return outgoing.unpermute(axis.all_to_all(out, receive, send))


def _all_gather(x: Tensor, choices: Tensor, weights: Tensor, compute: Compute, local: int, mesh: Mesh) -> Tensor:
    axis, tokens = mesh.moe, len(x)
    padding = (0, 0, 0, int(axis.max(choices.new_tensor(tokens))) - tokens)  # micro-batches differ between data ranks
    x, weights = (axis.all_gather(F.pad(tensor, padding)) for tensor in (x, weights))
    choices = axis.all_gather(F.pad(choices, padding, value=-1)) - mesh.expert.rank * local
    return axis.reduce_scatter(_local_pairs(x, choices, weights, compute, local, mesh))[:tokens]


def _deep_ep(x: Tensor, choices: Tensor, weights: Tensor, compute: Compute, local: int, mesh: Mesh) -> Tensor:
    group = mesh.moe.group
    x, choices, weights, _, handle = fused_a2a.fused_dispatch(x, choices, weights, local * mesh.expert.size, group)
    return fused_a2a.fused_combine(_local_pairs(x, choices, weights, compute, local, mesh), group, handle)[0]


def _local_pairs(x: Tensor, choices: Tensor, weights: Tensor, compute: Compute, local: int, mesh: Mesh) -> Tensor:
    """Sums each token's outputs from this rank's experts, which `choices` numbers from 0."""
    pairs = ((choices >= 0) & (choices < local)).flatten().nonzero()[:, 0]
    sources = pairs // choices.shape[1]
    out = _local(x[sources], choices.flatten()[pairs, None], weights.flatten()[pairs], compute, local, mesh)
    return torch.zeros_like(x, dtype=torch.float32).index_put_((sources,), out.float(), accumulate=True).to(x.dtype)
