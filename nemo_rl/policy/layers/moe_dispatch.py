"""MoE token dispatchers, which take tokens to their experts and back. `choices` and `weights` are [tokens, top-k]."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
import torch.nn.functional as F
from megatron.core.transformer.moe import fused_a2a
from torch import Tensor

from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.kernels.permutation import Permutation
from nemo_rl.models.architecture import Experts
from nemo_rl.policy.layers.collectives import Pending
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.moe_traffic import Traffic, count_stream, exchange_counts, replayed_traffic
from nemo_rl.policy.layers.tokens import TokenBatch

_DISPATCH, _COMBINE = "expert dispatch", "expert combine"


class Compute(Protocol):
    @property
    def row_multiple(self) -> int:
        """Each expert's rows are padded to a multiple of this."""

    def __call__(self, x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Takes tokens sorted by local expert, their weights, and each expert's count."""


# A chunk of tokens on its way to the experts. The call waits for it, runs the experts, and starts the way back.
Dispatched = Callable[[Compute], Pending]


class Dispatcher:
    def __init__(self, shape: Experts, config: MegatronConfig, mesh: Mesh) -> None:
        self._shape, self._config, self._mesh = shape, config, mesh
        self._local = shape.count // mesh.expert.size
        if mesh.moe.size > 1 and config.moe_enable_deepep and not fused_a2a.HAVE_DEEP_EP:
            raise refuse(
                "policy.megatron_cfg.moe_enable_deepep", "DeepEP is not installed.", "Install it, or turn it off."
            )

    def __call__(self, x: Tensor, choices: Tensor, weights: Tensor, compute: Compute, batch: TokenBatch) -> Tensor:
        return combined([chunk(compute) for chunk in self.start(x, choices, weights, batch)])

    def start(
        self, x: Tensor, choices: Tensor, weights: Tensor, batch: TokenBatch, column: int | None = None
    ) -> list[Dispatched]:
        """`column` numbers the MoE layer, if the choices are its router's. Their counts may then be known already."""
        if self._mesh.moe.size == 1:
            return [lambda compute: Pending.ready(run_experts(x, choices, weights, compute, self._local))]
        if self._config.moe_enable_deepep:
            return [partial(self._deep_ep, x, choices, weights)]
        count, gathers = self._config.moe_dispatch_chunks, self._config.moe_token_dispatcher_type == "allgather"
        sizes = [(len(x) + index) // count for index in reversed(range(count))]
        parts = zip(x.split(sizes), choices.split(sizes), weights.split(sizes), strict=True)
        chunks = [_TokenChunk(*own, self._by_destination(own[1])) for own in parts]
        traffic = None
        if column is not None:
            traffic = batch.traffic.get(column) or replayed_traffic(batch, self._shape, column, count)
        if not traffic:
            counts = [F.pad(c.outgoing.counts.view(-1, self._local), (0, 1), value=len(c.x)) for c in chunks]
            stacked = torch.stack(counts, 1)
            count_stream(batch).follow()
        # The device permutes the tokens while the host waits for the counts.
        rows = [chunk.x if gathers else chunk.outgoing.permute(chunk.x) for chunk in chunks]
        traffic = traffic or Traffic.by_chunk(exchange_counts(stacked, batch))
        if column is not None:
            batch.traffic[column] = traffic
        send = self._all_gather if gathers else self._all_to_all
        return [send(*own, batch) for own in zip(rows, chunks, traffic, strict=True)]

    def _by_destination(self, choices: Tensor) -> Permutation:
        """Each tensor-parallel part of an expert counts as an expert, so one all-to-all serves both expert axes."""
        local, parts = self._local, self._mesh.expert_tensor.size
        ranks = (choices // local * parts)[..., None] + torch.arange(parts, device=choices.device)
        return Permutation.of((ranks * local + (choices % local)[..., None]).flatten(1), self._mesh.moe.size * local)

    def _all_to_all(self, rows: Tensor, chunk: "_TokenChunk", traffic: Traffic, batch: TokenBatch) -> Dispatched:
        axis, outgoing = self._mesh.moe, chunk.outgoing
        send, receive = traffic.sent.sum(1).tolist(), traffic.received.sum(1).tolist()
        own_weights = chunk.weights.reshape(-1, 1)[outgoing.order // self._mesh.expert_tensor.size]
        weights, x = (axis.start_all_to_all(own, _DISPATCH, send, receive) for own in (own_weights, rows))
        experts = torch.arange(self._local, device=batch.device).repeat(axis.size)
        choices = experts.repeat_interleave(batch.tensor(traffic.received.flatten()), output_size=sum(receive))

        def finish(compute: Compute) -> Pending:
            out = run_experts(x.wait(), choices[:, None], weights.wait(), compute, self._local)
            return axis.start_all_to_all(out, _COMBINE, receive, send).then(outgoing.unpermute)

        return finish

    def _all_gather(self, rows: Tensor, chunk: "_TokenChunk", traffic: Traffic, batch: TokenBatch) -> Dispatched:
        axis, tokens = self._mesh.moe, len(rows)
        padding = (0, 0, 0, max(1, traffic.most_tokens) - tokens)  # micro-batches differ between data ranks
        own_choices = F.pad(chunk.choices, padding, value=-1)
        choices, weights, x = (
            axis.start_all_gather(own, _DISPATCH)
            for own in (own_choices, F.pad(chunk.weights, padding), F.pad(rows, padding))
        )

        def finish(compute: Compute) -> Pending:
            local_choices, pairs = choices.wait() - self._mesh.expert.rank * self._local, int(traffic.received.sum())
            out = self._local_pairs(x.wait(), local_choices, weights.wait(), compute, pairs)
            return axis.start_reduce_scatter(out, _COMBINE).then(lambda summed: summed[:tokens])

        return finish

    def _deep_ep(self, x: Tensor, choices: Tensor, weights: Tensor, compute: Compute) -> Pending:
        group = self._mesh.moe.group
        x, choices, weights, counts, handle = fused_a2a.fused_dispatch(x, choices, weights, self._shape.count, group)
        out = self._local_pairs(x, choices, weights, compute, int(counts.sum()))  # DeepEP counts on the host
        return Pending.ready(fused_a2a.fused_combine(out, group, handle)[0])

    def _local_pairs(self, x: Tensor, choices: Tensor, weights: Tensor, compute: Compute, count: int) -> Tensor:
        """Sums each token's outputs from this rank's experts. `choices` numbers them from 0, in `count` places."""
        is_elsewhere = ((choices < 0) | (choices >= self._local)).flatten()
        pairs = is_elsewhere.view(torch.uint8).argsort(stable=True)[:count]  # nonzero would wait for the device
        sources = pairs // choices.shape[1]
        out = run_experts(x[sources], choices.flatten()[pairs, None], weights.flatten()[pairs], compute, self._local)
        return torch.zeros_like(x, dtype=torch.float32).index_put_((sources,), out.float(), accumulate=True).to(x.dtype)


@dataclass(frozen=True)
class _TokenChunk:
    x: Tensor
    choices: Tensor
    weights: Tensor
    outgoing: Permutation


def run_experts(x: Tensor, choices: Tensor, weights: Tensor, compute: Compute, local: int) -> Tensor:
    """Sums each token's weighted outputs from the `local` experts of this rank."""
    by_expert = Permutation.of(choices, local).aligned(compute.row_multiple)
    return by_expert.unpermute(compute(by_expert.permute(x), by_expert.spread(weights), by_expert.counts))


def combined(chunks: list[Pending]) -> Tensor:
    return chunks[0].wait() if len(chunks) == 1 else torch.cat([chunk.wait() for chunk in chunks])
