"""A policy rank with many adapters. Each is one tensor, whose rows are its weights, Adam's moments and its gradient."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from nemo_rl.checkpointing.checkpoint import FIRST_MOMENT, SECOND_MOMENT, DamagedCheckpoint
from nemo_rl.checkpointing.tensors import Piece, StoredTensors, Written, write_pieces
from nemo_rl.checkpointing.whole import WITNESS, check_witness, witness_of
from nemo_rl.data.packing import DataParallelShard
from nemo_rl.distributed.process_group import Membership
from nemo_rl.errors import UserError
from nemo_rl.losses.interface import Loss
from nemo_rl.models.lora import Lora
from nemo_rl.planning.memory import Offload
from nemo_rl.policy.lora.store import AdapterStore, StoreCapacity
from nemo_rl.policy.spec import PassResult, PolicySpec
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.records.sampling import Sampling

if TYPE_CHECKING:
    from nemo_rl.policy.lora.slot import Factor

_WEIGHTS, _FIRST, _SECOND, _GRADIENT = _ROWS = range(4)
_PREFIXES = {_WEIGHTS: "", _FIRST: FIRST_MOMENT, _SECOND: SECOND_MOMENT}


@dataclass(frozen=True)
class Pooled:
    """An adapter in the pool."""

    name: str
    lora: Lora
    is_trained: bool = True  # otherwise it has only weights


@dataclass(frozen=True)
class Adam:
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    clip: float  # 0: none


@contextmanager
def _with_files() -> Iterator[None]:
    """A full disk or a damaged file fails one request, and the other adapters go on."""
    try:
        yield
    except DamagedCheckpoint as error:
        raise UserError(f"{error}.\n  Start from another saved state.") from None
    except OSError as error:
        raise UserError(f"The server's disk failed: {error}.\n  Tell its operator, and try again.") from None


class PoolWorker(PolicyWorker):
    def __init__(self, member: Membership, spec: PolicySpec, room: StoreCapacity) -> None:
        super().__init__(member, spec)
        from nemo_rl.policy.lora.optimizer import AdapterOptimizer  # only now that Megatron is imported
        from nemo_rl.policy.lora.slot import Slot

        assert spec.model.lora and isinstance(self._trainer.optimizer, AdapterOptimizer)
        self._optimizer = self._trainer.optimizer
        self._optimizer.discard_moments()
        self._slot, self._shelves = Slot(self._trainer.shards, spec.model.lora), AdapterStore(room, self.device)

    def forward_backward(self, share: DataParallelShard, sampling: Sampling, loss: Loss) -> PassResult:
        self._optimizer.clear_gradients()
        return self._trainer.forward_backward(share.micro_batches(), sampling, loss)

    def offload(self, offload: Offload, for_refit: bool) -> None:
        if offload.moves_policy:
            self._shelves.vacate()
        super().offload(offload, for_refit)

    @_with_files()
    def create_adapter(self, adapter: Pooled, seed: int) -> None:
        values, seeded = self._zeros(adapter), replace(self._spec, seed=seed)
        for factor in self._slot.factors(adapter.lora):
            factor.within(values[_WEIGHTS]).copy_(seeded.first_value(factor.weight, values.device, factor.region))
        self._shelves.put(adapter.name, values)

    @_with_files()
    def read_adapter(self, adapter: Pooled, folder: Path, with_optimizer: bool) -> None:
        values = self._zeros(adapter)
        pieces = list(_pieces(self._slot.factors(adapter.lora), values, with_optimizer))
        stored = StoredTensors(folder, {WITNESS, *(piece.key for piece in pieces)})
        for row in self._witness():
            check_witness(stored, row)
        for piece in pieces:
            stored.read_into(piece)
        self._shelves.put(adapter.name, values)

    @_with_files()
    def write_adapter(self, adapter: Pooled, folder: Path, with_optimizer: bool) -> list[Written]:
        own = _pieces(self._counted(adapter), self._shelves[adapter.name], with_optimizer)
        witness = [Piece(WITNESS, tuple(row.shape), (0,), row) for row in self._witness()]
        return write_pieces(folder, self.member.rank, [*own, *witness])

    @_with_files()
    def copy_adapter(self, adapter: Pooled, source: Pooled) -> None:
        self._shelves.put(adapter.name, self._shelves[source.name][:1].clone())

    @_with_files()
    def fetch_adapter(self, adapter: Pooled) -> None:
        self._shelves.fetch(adapter.name)

    @_with_files()
    def drop_adapter(self, adapter: Pooled) -> None:
        self._shelves.drop(adapter.name)

    def install_adapter(self, adapter: Pooled | None) -> None:
        if adapter:
            self._slot.fill(adapter.lora, self._shelves[adapter.name][_WEIGHTS])
        else:
            self._slot.empty()

    def keep_gradient(self, adapter: Pooled) -> bool:
        self._optimizer.reduce_gradients()
        total = self._shelves[adapter.name][_GRADIENT]
        gradient = self._slot.gradient(adapter.lora, total)
        if is_finite := math.isfinite(self._norm(adapter, gradient)):
            total += gradient
        return is_finite

    def update_adapter(self, adapter: Pooled, adam: Adam, earlier_updates: int) -> float:
        weights, first, second, gradient = self._shelves[adapter.name]
        norm = self._norm(adapter, gradient)
        if 0 < adam.clip < norm:
            gradient *= adam.clip / (norm + 1e-6)
        if math.isfinite(norm) and len(weights):  # a pipeline stage may have none of the targets
            step = torch.tensor(float(earlier_updates), device=self.device)
            settings = {name: value for name, value in vars(adam).items() if name != "clip"}
            adamw(
                [weights],
                [gradient],
                [first],
                [second],
                [],
                [step],
                fused=True,
                amsgrad=False,
                maximize=False,
                **settings,
            )
        gradient.zero_()
        return norm

    def _zeros(self, adapter: Pooled) -> Tensor:
        """On the host, where a seed gives the same values whatever the device is."""
        return torch.zeros(len(_ROWS) if adapter.is_trained else 1, self._slot.size(adapter.lora))

    def _counted(self, adapter: Pooled) -> list["Factor"]:
        """Over all ranks, these are each element once."""
        return [own for own in self._slot.factors(adapter.lora) if own.shard.parameter in self._optimizer.counted]

    def _norm(self, adapter: Pooled, gradient: Tensor) -> float:
        squares = torch.zeros(1, dtype=torch.float64, device=self.device)
        for factor in self._counted(adapter):
            squares += torch.linalg.vector_norm(factor.within(gradient), dtype=torch.float64).square()
        dist.all_reduce(squares)
        return float(squares.sqrt())

    def _witness(self) -> list[Tensor]:
        """Empty on all ranks but the first."""
        name = witness_of(self._spec.model).name
        return [shard.data[0] for shard in self._trainer.base if shard.weight.name == name and not self.member.rank]


def _pieces(factors: list["Factor"], values: Tensor, with_optimizer: bool) -> Iterator[Piece]:
    for row in _PREFIXES if with_optimizer else [_WEIGHTS]:
        for own in factors:
            yield Piece(_PREFIXES[row] + own.weight.name, own.weight.shape, own.shard.offsets, own.within(values[row]))
