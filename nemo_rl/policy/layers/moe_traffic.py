"""How many tokens go to each expert of each rank. The host must know that before it can launch an all-to-all.

A rank's counts are [ranks, chunks, local experts + 1], and the last column has the chunk's number of tokens.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nemo_rl.models.architecture import Experts
from nemo_rl.policy.layers import collectives
from nemo_rl.policy.layers.streams import SideStream
from nemo_rl.policy.layers.tokens import TokenBatch

_UNKNOWN = -1


@dataclass(frozen=True)
class Traffic:
    """Of one chunk of a layer's tokens."""

    sent: np.ndarray  # [ranks, local experts]
    received: np.ndarray
    most_tokens: int  # of any rank

    @classmethod
    def by_chunk(cls, counts: np.ndarray) -> list["Traffic"]:
        """`counts` has this rank's counts, and then what the other ranks counted for it."""
        return [cls(sent[:, :-1], got[:, :-1], int(got[:, -1].max())) for sent, got in np.moveaxis(counts, 2, 0)]


def count_stream(batch: TokenBatch) -> SideStream:
    return SideStream.of(batch.device, "token counts")


def exchange_counts(counts: Tensor, batch: TokenBatch) -> np.ndarray:
    """The host waits only for the side stream, so the device goes on with whatever the computing stream still has."""
    with count_stream(batch).current():
        received = collectives.all_to_all(counts, batch.mesh.moe.group, "token counts").wait()
        return torch.stack([counts, received]).cpu().numpy()


def replayed_traffic(batch: TokenBatch, shape: Experts, column: int, chunks: int) -> list[Traffic] | None:
    """The traffic of a MoE layer, if every rank replays its routing. One exchange serves all of a micro-batch's."""
    if batch.replayed_counts is None:
        with count_stream(batch).current():
            batch.replayed_counts = exchange_counts(batch.tensor(_count_replayed(batch, shape, chunks)), batch)
    counts = batch.replayed_counts[:, :, column]
    return None if (counts == _UNKNOWN).any() else Traffic.by_chunk(counts)


def replayed_routes(batch: TokenBatch, shape: Experts, columns: int | slice) -> np.ndarray:
    """The experts of the shard's tokens in those MoE layers. Padding takes the experts in turn."""
    routed, tokens = batch.micro_batch.replay.routed_experts, batch.shard_tokens
    assert routed is not None
    given, padding = np.split(tokens, [tokens.searchsorted(len(routed))])
    routes = routed[given, columns].astype(np.int64)
    in_turn = padding.reshape(-1, *[1] * (routes.ndim - 1)) * shape.per_token + np.arange(shape.per_token)
    return np.concatenate([routes, np.broadcast_to(in_turn % shape.count, (len(padding), *routes.shape[1:]))])


def _count_replayed(batch: TokenBatch, shape: Experts, chunks: int) -> np.ndarray:
    """This rank's counts for every MoE layer: [ranks, layers, chunks, local experts + 1]."""
    mesh = batch.mesh
    counts = np.full((mesh.expert.size, len(shape.layers), chunks, shape.count // mesh.expert.size + 1), _UNKNOWN)
    if batch.micro_batch.replay.routed_experts is not None:
        routes = replayed_routes(batch, shape, slice(None))
        layers = routes.shape[1]  # an MTP layer has none
        routes += np.arange(layers)[:, None] * shape.count
        for index, chunk in enumerate(np.array_split(routes, chunks)):
            by_expert = np.bincount(chunk.ravel(), minlength=layers * shape.count)
            counts[:, :layers, index, :-1] = by_expert.reshape(layers, mesh.expert.size, -1).swapaxes(0, 1)
            counts[:, :layers, index, -1] = len(chunk)
    return counts.repeat(mesh.expert_tensor.size, 0)
