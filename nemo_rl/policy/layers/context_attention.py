"""Causal attention of this context rank's tokens to the keys of all context ranks, in the ways of `cp_comm_type`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nemo_rl.kernels.attention import attend
from nemo_rl.kernels.blockwise_attention import BlockwiseGradients, BlockwiseOutput
from nemo_rl.planning.context import CpComm
from nemo_rl.policy.layers import collectives
from nemo_rl.policy.layers.collectives import Collective
from nemo_rl.policy.layers.mesh import Axis
from nemo_rl.policy.layers.tokens import TokenBatch, joined_chunks
from nemo_rl.policy.layers.ulysses import own_heads, to_heads, to_tokens


def attend_in_context(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    batch: TokenBatch,
    comm: CpComm,
    window: int = 0,
    factor: float = 1,
    sinks: Tensor | None = None,
) -> Tensor:
    """As `attend`, but the keys and values are those of this rank's tokens."""
    if batch.mesh.context.size == 1:
        return attend(query, key, value, batch.mask(window), factor, sinks)
    pairs = torch.cat([key, value], 2)  # they travel together
    if comm == "a2a":
        return _ulysses(query, pairs, batch, window, factor, sinks)
    function = _RingAttention if comm == "p2p" else _GatheringAttention
    return function.apply(query.contiguous(), pairs, sinks, batch, window, factor)


def _ulysses(
    query: Tensor, pairs: Tensor, batch: TokenBatch, window: int, factor: float, sinks: Tensor | None
) -> Tensor:
    """A rank attends with its heads for all tokens. Half of those heads compute while the other half travels."""
    ranks, groups = batch.mesh.context.size, pairs.shape[1]
    heads, shares_keys = query.shape[1] // ranks, ranks % groups == 0  # then all of a rank's heads have the same keys
    count = 2 if heads % 2 == 0 and (shares_keys or groups % (2 * ranks) == 0) else 1

    def parts(x: Tensor) -> list[Tensor]:
        return [part.flatten(1, 2) for part in x.unflatten(1, (ranks, count, -1)).unbind(2)]

    of_keys = [pairs] if shares_keys or count == 1 else parts(pairs)
    arriving = [
        (to_heads(part, batch), to_heads(of_keys[index], batch) if index < len(of_keys) else None)
        for index, part in enumerate(parts(query))
    ]
    mask, leaving = batch.mask_between(range(ranks), range(ranks), window), []
    for index, (queries, keys) in enumerate(arriving):
        if keys:
            key, value = keys.wait().tensor_split([query.shape[2]], 2)
        own_sinks = None if sinks is None else own_heads(sinks, batch).chunk(count)[index]
        leaving.append(to_tokens(attend(queries.wait(), key, value, mask, factor, own_sinks), batch))
    return torch.stack([part.wait().unflatten(1, (ranks, -1)) for part in leaving], 2).flatten(1, 3)


class _GatheringAttention(torch.autograd.Function):
    """A rank attends to its own keys while the others' arrive, and computes their gradient while the others' leaves."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, pairs: Tensor, sinks: Tensor | None, batch: TokenBatch, window: int, factor: float
    ) -> Tensor:
        axis, output = batch.mesh.context, BlockwiseOutput(query, factor, sinks)
        gathering = collectives.all_gather(pairs, axis.group, "key gather")
        others = [rank for rank in range(axis.size) if rank != axis.rank]
        masks = [batch.mask_between([axis.rank], ranks, window) for ranks in ([axis.rank], others)]
        output.add(pairs, masks[0])
        order = [index for index in batch.chunks.argsort() if index // 2 != axis.rank]
        gathered = joined_chunks(gathering.wait(), 2 * axis.size, order)
        output.add(gathered, masks[1])
        out, log_sum = output.result()
        ctx.save_for_backward(query, out, log_sum, sinks, pairs, gathered)
        ctx.settings = axis, masks, order, factor
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (*saved, pairs, gathered), (axis, masks, order, factor) = ctx.saved_tensors, ctx.settings
        gradients, zeros = BlockwiseGradients(d_out, factor, *saved), torch.zeros_like(pairs[: len(pairs) // 2])
        chunks = dict(zip(order, gradients.add(gathered, masks[1]).chunk(len(order)), strict=True))
        by_rank = torch.cat([chunks.pop(index, zeros) for index in range(2 * axis.size)])
        scattering = collectives.reduce_scatter(by_rank, axis.group, "key gather, backward")
        d_pairs = gradients.add(pairs, masks[0]) + scattering.wait()
        return gradients.of_query(), d_pairs, gradients.of_sinks(), None, None, None


class _RingAttention(torch.autograd.Function):
    """A rank attends to one rank's keys while the next rank's arrive, and keeps only its own."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, pairs: Tensor, sinks: Tensor | None, batch: TokenBatch, window: int, factor: float
    ) -> Tensor:
        axis, output = batch.mesh.context, BlockwiseOutput(query, factor, sinks)
        for owner, block in _round_the_ring(pairs, axis, "key ring"):
            output.add(block, batch.mask_between([axis.rank], [owner], window))
        out, log_sum = output.result()
        ctx.save_for_backward(query, out, log_sum, sinks, pairs)
        ctx.settings = batch, window, factor
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        """Each block's gradient follows it round the ring, summed in float32, and ends at the block's owner."""
        (*saved, pairs), (batch, window, factor) = ctx.saved_tensors, ctx.settings
        axis, gradients, sums = batch.mesh.context, BlockwiseGradients(d_out, factor, *saved), None
        for owner, block in _round_the_ring(pairs, axis, "key ring, backward"):
            d_block = gradients.add(block, batch.mask_between([axis.rank], [owner], window)).float()
            sums = _pass_on(d_block.add_(sums.wait()) if sums else d_block, axis, "key ring, backward")
        assert sums
        return gradients.of_query(), sums.wait().to(pairs.dtype), gradients.of_sinks(), None, None, None


def _round_the_ring(block: Tensor, axis: Axis, name: str) -> Iterator[tuple[int, Tensor]]:
    """Every rank with its block, starting here. The next block is on its way while the caller uses this one."""
    for step in range(axis.size - 1):
        arriving = _pass_on(block, axis, name)
        yield (axis.rank - step) % axis.size, block
        block = arriving.wait()
    yield (axis.rank + 1) % axis.size, block


def _pass_on(x: Tensor, axis: Axis, name: str) -> Collective:
    send, receive = (
        [len(x) * (peer == (axis.rank + step) % axis.size) for peer in range(axis.size)] for step in (1, -1)
    )
    return collectives.all_to_all(x, axis.group, name, send, receive)
