"""One rank's part of every teacher. They live in the policy's process, and wait on the host between their passes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nemo_rl.config.schema.distillation import DistillationConfig
from nemo_rl.distributed.offloading import Offloader
from nemo_rl.models.table import EMBEDDING, HEAD, Role
from nemo_rl.policy.compat.parallel_state import ParallelState
from nemo_rl.policy.distillation.teacher_logprobs import METHODS, Vocabulary
from nemo_rl.policy.layers.tokens import TokenBatch
from nemo_rl.policy.layers.transformer import Transformer
from nemo_rl.policy.shards import bind
from nemo_rl.policy.spec import PassResult, PolicySpec
from nemo_rl.policy.trainer import build_model, run_schedule, start_megatron
from nemo_rl.records.micro_batch import MicroBatch


class Teachers:
    def __init__(self, spec: PolicySpec, student: Transformer, timeout: timedelta) -> None:
        assert spec.teaching
        self._student, self._device, self._teachers = student, student.blueprint.device, list[_Teacher]()
        # Models with the same axes share process groups, since NCCL keeps buffers on the device for each.
        groups = {spec.layout.summary(): ParallelState.current()}
        for own in spec.teaching.teachers:
            if (axes := own.layout.summary()) not in groups:
                with ParallelState.blank().in_use():
                    start_megatron(own, self._device, timeout)
                    groups[axes] = ParallelState.current()
            self._teachers.append(_Teacher(own, self._device, groups[axes]))
        self.teach_by(spec.teaching.config)

    def teach_by(self, config: DistillationConfig) -> None:
        method = METHODS[config.kl_over]
        heads = [self._head(own.spec) for own in self._teachers if method is Vocabulary and self._student.post_process]
        self._method, self._heads = method(config, heads), Offloader(heads, constant=True)
        self._student.compare = self._method.read
        self._park(self._heads)

    def score(self, teacher: int, batches: Sequence[MicroBatch], temperature: float) -> PassResult:
        own, result = self._teachers[teacher], PassResult()
        mesh = own.model.blueprint.mesh

        def finish(rows: TokenBatch, hidden: Tensor) -> tuple[Tensor, Tensor, None]:
            teacher_logprobs = self._method.write(own.model.readout(hidden, rows), teacher, temperature)
            result.teacher_logprobs |= teacher_logprobs if mesh.tensor.rank == mesh.context.rank == 0 else {}
            return hidden.new_zeros(()), torch.tensor(0, dtype=torch.int), None

        def start(queue: Iterator[MicroBatch], model: Any) -> tuple[Tensor, Any]:
            rows = TokenBatch(next(queue), own.model.blueprint.model.rope, mesh, self._device)
            return model(rows), partial(finish, rows)

        own.weights.fetch()
        with torch.no_grad(), own.groups.in_use():
            run_schedule(start, batches, own.model, forward_only=True)
        self._park(own.weights)
        return result

    @contextmanager
    def attending(self) -> Iterator[None]:
        """Around the policy's backward passes."""
        self._heads.fetch()
        yield
        self._heads.park()

    def _head(self, spec: PolicySpec) -> Tensor:
        """Read again from the teacher's files, since the policy divides the vocabulary in its own way."""
        model, axis = spec.model.architecture, self._student.blueprint.mesh.tensor
        (weight,) = (own for own in spec.model.outline[None] if own.name == (EMBEDDING if model.tied_head else HEAD))
        size = model.vocab_size // axis.size
        region = slice(axis.rank * size, (axis.rank + 1) * size), slice(0, model.hidden_size)
        dtype = getattr(torch, spec.config.precision)
        return spec.first_value(weight, self._device, region).to(self._device, dtype, copy=True)

    def _park(self, parking: Offloader) -> None:
        parking.park()
        if self._device.type == "cuda" and self._student.blueprint.config.empty_unused_memory_level:
            torch.cuda.empty_cache()


class _Teacher:
    def __init__(self, spec: PolicySpec, device: torch.device, groups: ParallelState) -> None:
        self.spec, self.groups = spec, groups
        with groups.in_use():
            self.model = build_model(spec, device)
        for shard in bind(self.model, [replace(weight, role=Role.FROZEN) for weight in spec.model.weights]):
            shard.data.copy_(spec.first_value(shard.weight, device, shard.region))
        self.weights = Offloader(self.model.parameters(), constant=True)
        self.weights.park()
