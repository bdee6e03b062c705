"""A rank's part of a checkpoint: rectangular blocks of named tensors, so that any parallel layout can read them."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_rl.checkpointing.adapted import BASE_FINGERPRINT, check_base_fingerprint
from nemo_rl.checkpointing.checkpoint import OPTIMIZER_STATE
from nemo_rl.checkpointing.tensors import Piece, RankFile, StoredTensors, staged, write_pieces
from nemo_rl.models.fp8 import SCALE
from nemo_rl.policy.shards import Shard
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.policy.trainer import Trainer


def start_save(
    trainer: Trainer, spec: PolicySpec, folder: Path, with_optimizer: bool, untrained: Iterable[Piece] | None = None
) -> Future[list[RankFile]]:
    """Training may go on once this returns: this rank's pieces are written by then, or copied to the host."""
    in_background = spec.config.megatron_cfg.checkpoint.async_save
    if untrained is None:
        untrained = trainer.base_fingerprint() if trainer.adapters else _unused_pieces(spec)
    with trainer.optimizer.state_on_device():
        pieces = _local_pieces(trainer, with_optimizer)
        trained = staged(pieces) if in_background else pieces
        writer = ThreadPoolExecutor(1)
        saving = writer.submit(write_pieces, folder, dist.get_rank(), chain(trained, untrained))
        writer.shutdown(wait=not in_background)
    return saving


def _local_pieces(trainer: Trainer, with_optimizer: bool) -> Iterator[Piece]:
    """Each element is written by one rank, and data-parallel replicas share the work."""
    shards = [shard for shard in trainer.shards if not shard.is_duplicate(trainer.model.builder.mesh)]
    dense, experts = ([s for s in shards if (s.weight.expert is None) == kind] for kind in (True, False))
    spans = _split_evenly(dense, parallel_state.get_data_parallel_group(with_context_parallel=True))
    for shard, span in chain(spans, _split_evenly(experts, parallel_state.get_expert_data_parallel_group())):
        of_weights = span if shard.is_kept is None else range(shard.parameter.numel() * shard.is_kept)
        yield from _blocks("", shard, shard.parameter.data.view(-1), 0, of_weights)
        if with_optimizer and (state := trainer.optimizer.state.get(shard.parameter)):
            saved = state.span if trainer.optimizer.is_sharded else span
            for prefix, values in state.tensors.items():
                yield from _blocks(prefix, shard, values.view(-1), state.span.start, saved)


def _unused_pieces(spec: PolicySpec) -> Iterator[Piece]:
    """Tensors that nothing computes with, such as an untrained MTP layer, come straight from the model's files."""
    for weight in spec.unused_weights[dist.get_rank() :: dist.get_world_size()]:
        tensor = spec.initial_value(weight, torch.device("cpu"))
        is_dequantised = weight.name + SCALE in (spec.files or ())
        tensor = tensor.to(getattr(torch, spec.config.precision)) if is_dequantised else tensor
        yield Piece(weight.name, weight.shape, (0,) * tensor.dim(), tensor)


def restore(trainer: Trainer, spec: PolicySpec, folder: Path, updates: int, with_optimizer: bool = True) -> None:
    keys = {kind + shard.weight.name for shard in trainer.shards for kind in ("", *OPTIMIZER_STATE)}
    stored = StoredTensors(folder, keys | {BASE_FINGERPRINT})
    for piece in trainer.base_fingerprint():
        check_base_fingerprint(stored, piece.data)
    for shard in trainer.optimizer.loading(trainer.shards):
        stored.read_into(Piece(shard.weight.name, shard.weight.shape, shard.offsets, shard.data))
    has_state = with_optimizer and any(key.startswith(OPTIMIZER_STATE) for key in stored.blocks)
    with trainer.optimizer.state_on_device():
        trainer.optimizer.restart(updates)
        for shard in trainer.shards:
            if has_state and (state := trainer.optimizer.state.get(shard.parameter)):
                for prefix, values in state.tensors.items():
                    for piece in _blocks(prefix, shard, values.view(-1), state.span.start, state.span):
                        stored.read_into(piece)


def _split_evenly(shards: list[Shard], replicas: dist.ProcessGroup) -> Iterator[tuple[Shard, range]]:
    """A replica takes one range of all the shards together, so few are cut. Spans count from a parameter's start."""
    size = sum(shard.size for shard in shards)
    start, stop = (size * (replicas.rank() + end) // replicas.size() for end in (0, 1))
    for shard in shards:
        yield shard, range(shard.start + start, shard.start + stop)
        start, stop = start - shard.size, stop - shard.size


def _blocks(prefix: str, shard: Shard, values: Tensor, first: int, span: range) -> Iterator[Piece]:
    """Cuts a span of a parameter into blocks. `values` holds the flattened parameter from element `first` on.

    A flat range of a matrix is the end of a row, some whole rows, and the start of a row.
    """
    width = shard.shape[1] if len(shard.shape) == 2 else 1
    overlap = shard.overlap(span)
    start, stop = overlap.start, overlap.stop
    while start < stop:
        row, column = divmod(start, width)
        is_partial = column or stop - start < width
        rows, columns = (1, min(width - column, stop - start)) if is_partial else ((stop - start) // width, width)
        data = values[shard.start + start - first :][: rows * columns].view((rows, columns)[: len(shard.shape)])
        offsets = tuple(origin + index for origin, index in zip(shard.offsets, (row, column), strict=False))
        yield Piece(prefix + shard.weight.name, shard.weight.shape, offsets, data)
        start += rows * columns
