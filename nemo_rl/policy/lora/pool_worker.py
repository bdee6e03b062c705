"""A policy rank with many adapters. Each is one tensor, whose rows are its weights, Adam's moments and its gradient."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nemo_rl.checkpointing.adapted import BASE_FINGERPRINT, check_base_fingerprint
from nemo_rl.checkpointing.checkpoint import FIRST_MOMENT, SECOND_MOMENT, DamagedCheckpoint
from nemo_rl.checkpointing.tensors import Piece, RankFile, StoredTensors, write_pieces
from nemo_rl.data.packing import DataParallelShard
from nemo_rl.distributed.process_group import Membership
from nemo_rl.errors import UserError
from nemo_rl.losses.interface import Loss
from nemo_rl.models.lora import Lora
from nemo_rl.planning.memory import Offload
from nemo_rl.policy.lora.store import AdapterStore, StoreCapacity
from nemo_rl.policy.optim.adamw import adamw_step
from nemo_rl.policy.optim.clipping import clip, global_norm
from nemo_rl.policy.spec import PassResult, PolicySpec
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.records.sampling import Sampling

if TYPE_CHECKING:
    from nemo_rl.policy.lora.slot import Factor

_WEIGHTS, _FIRST, _SECOND, _GRADIENT = _ROWS = range(4)
_PREFIXES = {_WEIGHTS: "", _FIRST: FIRST_MOMENT, _SECOND: SECOND_MOMENT}


@dataclass(frozen=True)
class PooledAdapter:
    name: str
    lora: Lora
    is_trained: bool = True  # otherwise it has only weights


@dataclass(frozen=True)
class AdamSettings:
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    clip: float  # 0: none


@contextmanager
def _file_errors() -> Iterator[None]:
    """A full disk or a damaged file fails one request, and the other adapters go on."""
    try:
        yield
    except DamagedCheckpoint as error:
        raise UserError(f"{error}.\n  Start from another saved state.") from None
    except OSError as error:
        raise UserError(f"The server's disk failed: {error}.\n  Tell its operator, and try again.") from None


class PoolWorker(PolicyWorker):
    def __init__(self, member: Membership, spec: PolicySpec, capacity: StoreCapacity) -> None:
        super().__init__(member, spec)
        from nemo_rl.policy.lora.optimizer import AdapterOptimizer  # only now that Megatron is imported
        from nemo_rl.policy.lora.slot import Slot

        assert spec.model.lora and isinstance(self._trainer.optimizer, AdapterOptimizer)
        self._optimizer = self._trainer.optimizer
        self._optimizer.discard_moments()
        self._slot = Slot(self._trainer.shards, spec.model.lora)
        self._adapters = AdapterStore(capacity, self.device)

    def forward_backward(
        self, data: DataParallelShard, sampling: Sampling, loss: Loss, is_last: bool = True
    ) -> PassResult:
        self._optimizer.clear_gradients()
        return self._trainer.forward_backward(data.micro_batches(), sampling, loss)

    def offload(self, offload: Offload, for_refit: bool) -> None:
        if offload.moves_policy:
            self._adapters.move_to_host()
        super().offload(offload, for_refit)

    @_file_errors()
    def create_adapter(self, adapter: PooledAdapter, seed: int) -> None:
        values, seeded = self._zeros(adapter), replace(self._spec, seed=seed)
        for factor in self._slot.factors(adapter.lora):
            factor.within(values[_WEIGHTS]).copy_(seeded.initial_value(factor.weight, values.device, factor.region))
        self._adapters.put(adapter.name, values)

    @_file_errors()
    def read_adapter(self, adapter: PooledAdapter, folder: Path, with_optimizer: bool) -> None:
        values = self._zeros(adapter)
        pieces = list(_pieces(self._slot.factors(adapter.lora), values, with_optimizer))
        stored = StoredTensors(folder, {BASE_FINGERPRINT, *(piece.key for piece in pieces)})
        for piece in self._trainer.base_fingerprint():
            check_base_fingerprint(stored, piece.data)
        for piece in pieces:
            stored.read_into(piece)
        self._adapters.put(adapter.name, values)

    @_file_errors()
    def write_adapter(self, adapter: PooledAdapter, folder: Path, with_optimizer: bool) -> list[RankFile]:
        pieces = _pieces(self._first_replicas(adapter), self._adapters[adapter.name], with_optimizer)
        return write_pieces(folder, self.member.rank, [*pieces, *self._trainer.base_fingerprint()])

    @_file_errors()
    def copy_adapter(self, adapter: PooledAdapter, source: PooledAdapter) -> None:
        self._adapters.put(adapter.name, self._adapters[source.name][:1].clone())

    @_file_errors()
    def fetch_adapter(self, adapter: PooledAdapter) -> None:
        self._adapters.fetch(adapter.name)

    @_file_errors()
    def drop_adapter(self, adapter: PooledAdapter) -> None:
        self._adapters.drop(adapter.name)

    def install_adapter(self, adapter: PooledAdapter | None) -> None:
        if adapter:
            self._slot.fill(adapter.lora, self._adapters[adapter.name][_WEIGHTS])
        else:
            self._slot.empty()

    def keep_gradient(self, adapter: PooledAdapter) -> bool:
        self._optimizer.reduce_gradients()
        total = self._adapters[adapter.name][_GRADIENT]
        gradient = self._slot.gradient(adapter.lora, total)
        if is_finite := math.isfinite(self._norm(adapter, gradient)):
            total += gradient
        return is_finite

    def update_adapter(self, adapter: PooledAdapter, adam: AdamSettings, earlier_updates: int) -> float:
        weights, first, second, gradient = self._adapters[adapter.name]
        norm = self._norm(adapter, gradient)
        if math.isfinite(norm) and len(weights):  # a pipeline stage may have none of the targets
            clip(gradient, norm, adam.clip)
            group = vars(adam) | {"betas": (adam.beta1, adam.beta2)}
            adamw_step([(weights, gradient, first, second)], group, earlier_updates)
        gradient.zero_()
        return norm

    def _zeros(self, adapter: PooledAdapter) -> Tensor:
        """A new adapter starts on the host, where a seed gives the same values whatever the device is."""
        size = sum(factor.size for factor in self._slot.factors(adapter.lora))
        return torch.zeros(len(_ROWS) if adapter.is_trained else 1, size)

    def _first_replicas(self, adapter: PooledAdapter) -> list["Factor"]:
        """The factors of which this rank has the first replica. Over all ranks, they cover each element once."""
        return [f for f in self._slot.factors(adapter.lora) if f.slot.parameter in self._optimizer.first_replicas]

    def _norm(self, adapter: PooledAdapter, gradient: Tensor) -> float:
        return global_norm((factor.within(gradient) for factor in self._first_replicas(adapter)), self.device)


def _pieces(factors: list["Factor"], values: Tensor, with_optimizer: bool) -> Iterator[Piece]:
    for row in _PREFIXES if with_optimizer else [_WEIGHTS]:
        for f in factors:
            yield Piece(_PREFIXES[row] + f.weight.name, f.weight.shape, f.offsets, f.within(values[row]))
