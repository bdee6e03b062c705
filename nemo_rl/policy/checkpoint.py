"""A rank's share of a checkpoint: boxes of whole tensors, by name, so that any layout can read them."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_rl.checkpointing.checkpoint import OPTIMIZER_STATE
from nemo_rl.checkpointing.tensors import Piece, StoredTensors, Written, staged, write_pieces
from nemo_rl.checkpointing.whole import WITNESS, check_witness, witness_of
from nemo_rl.models.fp8 import SCALE
from nemo_rl.models.table import Weight
from nemo_rl.policy.shards import Shard
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.policy.trainer import Trainer


def start_save(trainer: Trainer, spec: PolicySpec, folder: Path, with_optimizer: bool) -> Future[list[Written]]:
    """The trainer may go on once this returns: its share is written by then, or copied to the host."""
    in_background, rank = spec.config.megatron_cfg.checkpoint.async_save, dist.get_rank()
    with trainer.optimizer.state_on_device():
        own: Iterable[Piece] = _own_pieces(trainer, with_optimizer)
        if in_background:
            own = staged(own)
        writer = ThreadPoolExecutor(1)
        saving = writer.submit(write_pieces, folder, rank, chain(own, _of_the_base(trainer, spec)))
        writer.shutdown(wait=not in_background)
    return saving


def _own_pieces(trainer: Trainer, with_optimizer: bool) -> Iterator[Piece]:
    """Each element is written by one rank, and replicas share the work."""
    mesh, shards = trainer.model.blueprint.mesh, []
    for shard in trainer.shards:
        axis = mesh.tensor if shard.weight.expert is None else mesh.expert_tensor
        # Not a later stage's copy of the embedding, nor a second copy of what every tensor rank holds.
        if not (vars(shard.parameter).get("shared") or (shard.weight.split is None and axis.rank)):
            shards.append(shard)
    dense, experts = ([own for own in shards if (own.weight.expert is None) == kind] for kind in (True, False))
    shares = _even_share(dense, parallel_state.get_data_parallel_group(with_context_parallel=True))
    for shard, own in chain(shares, _even_share(experts, parallel_state.get_expert_data_parallel_group())):
        yield from _boxes("", shard, shard.parameter.data.view(-1), 0, own)
        if with_optimizer and (state := trainer.optimizer.state.get(shard.parameter)):
            span = state.span if trainer.optimizer.is_sharded else own
            for prefix, values in state.tensors.items():
                yield from _boxes(prefix, shard, values.view(-1), state.span.start, span)


def _of_the_base(trainer: Trainer, spec: PolicySpec) -> Iterable[Piece]:
    if not trainer.adapters:
        return _carried_pieces(spec, spec.carried[dist.get_rank() :: dist.get_world_size()])
    return [Piece(WITNESS, tuple(row.shape), (0,), row.to("cpu", copy=True)) for row in _witness(trainer, spec)]


def _carried_pieces(spec: PolicySpec, weights: list[Weight]) -> Iterator[Piece]:
    """Tensors that nothing computes with, such as an untrained MTP layer, come straight from the model's files."""
    for weight in weights:
        tensor = spec.first_value(weight, torch.device("cpu"))
        is_dequantised = weight.name + SCALE in (spec.files or ())
        tensor = tensor.to(getattr(torch, spec.config.precision)) if is_dequantised else tensor
        yield Piece(weight.name, weight.shape, (0,) * tensor.dim(), tensor)


def _witness(trainer: Trainer, spec: PolicySpec) -> list[Tensor]:
    """Empty on all ranks but the first."""
    name = witness_of(spec.model).name
    return [shard.data[0] for shard in trainer.base if shard.weight.name == name and dist.get_rank() == 0]


def restore(trainer: Trainer, spec: PolicySpec, folder: Path, updates: int) -> None:
    keys = {kind + shard.weight.name for shard in trainer.shards for kind in ("", *OPTIMIZER_STATE)}
    stored = StoredTensors(folder, keys | {WITNESS})
    for row in _witness(trainer, spec) if trainer.adapters else ():
        check_witness(stored, row)
    for shard in trainer.shards:
        stored.read_into(Piece(shard.weight.name, shard.weight.shape, shard.offsets, shard.data))
    has_state = any(key.startswith(OPTIMIZER_STATE) for key in stored.blocks)
    with trainer.optimizer.state_on_device():
        trainer.optimizer.restart(updates)
        for shard in trainer.shards:
            if has_state and (state := trainer.optimizer.state.get(shard.parameter)):
                for prefix, values in state.tensors.items():
                    for piece in _boxes(prefix, shard, values.view(-1), state.span.start, state.span):
                        stored.read_into(piece)


def _even_share(shards: list[Shard], replicas: dist.ProcessGroup) -> Iterator[tuple[Shard, range]]:
    """A replica takes one run of all the shards, so few of them are cut. A range counts from its parameter's start."""
    size = sum(shard.size for shard in shards)
    start, stop = (size * (replicas.rank() + end) // replicas.size() for end in (0, 1))
    for shard in shards:
        yield shard, range(shard.start + start, shard.start + stop)
        start, stop = start - shard.size, stop - shard.size


def _boxes(prefix: str, shard: Shard, values: Tensor, first: int, span: range) -> Iterator[Piece]:
    """`values` holds the flattened parameter from element `first` on.

    A flat run of a matrix is the end of a row, some whole rows, and the start of a row.
    """
    width = shard.shape[1] if len(shard.shape) == 2 else 1
    own = shard.overlap(span)
    start, stop = own.start, own.stop
    while start < stop:
        row, column = divmod(start, width)
        is_partial = column or stop - start < width
        rows, columns = (1, min(width - column, stop - start)) if is_partial else ((stop - start) // width, width)
        data = values[shard.start + start - first :][: rows * columns].view((rows, columns)[: len(shard.shape)])
        offsets = tuple(origin + place for origin, place in zip(shard.offsets, (row, column), strict=False))
        yield Piece(prefix + shard.weight.name, shard.weight.shape, offsets, data)
        start += rows * columns
