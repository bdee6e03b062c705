"""One rank's shards of every teacher. They live in the policy's process, and are offloaded between their passes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from nemo_rl.config.schema.distillation import DistillationConfig
from nemo_rl.distributed.offloading import Offloader
from nemo_rl.models.table import EMBEDDING, HEAD, Role
from nemo_rl.policy.compat.parallel_state import current_groups, using_groups
from nemo_rl.policy.distillation.teacher_logprobs import ESTIMATORS, Vocabulary
from nemo_rl.policy.layers.tokens import TokenBatch
from nemo_rl.policy.layers.transformer import Transformer
from nemo_rl.policy.pipeline import build_model, run_pipeline, start_megatron
from nemo_rl.policy.shards import bind
from nemo_rl.policy.spec import PassResult, PolicySpec
from nemo_rl.records.micro_batch import MicroBatch


class Teachers:
    def __init__(self, spec: PolicySpec, student: Transformer, timeout: timedelta) -> None:
        assert spec.distillation
        self._student, self._device = student, student.builder.device
        self._teachers: list[_Teacher] = []
        # Models with the same axes share process groups, since NCCL keeps buffers on the device for each.
        groups = {tuple(spec.layout.axes.values()): current_groups()}
        for teacher in spec.distillation.teachers:
            if (axes := tuple(teacher.layout.axes.values())) not in groups:
                with using_groups(None):
                    start_megatron(teacher, self._device, timeout)
                    groups[axes] = current_groups()
            self._teachers.append(_Teacher(teacher, self._device, groups[axes]))
        self.configure(spec.distillation.config)

    def configure(self, config: DistillationConfig) -> None:
        """Chooses the KL estimator, and gives it to the student."""
        kind = ESTIMATORS[config.kl_over]
        heads = [self._head(t.spec) for t in self._teachers if kind is Vocabulary and self._student.post_process]
        self._estimator = kind(config, heads)
        self._student.teacher_kl = self._estimator.teacher_kl
        self._heads = Offloader(heads, constant=True)
        self._move_to_host(self._heads)

    def score(self, index: int, batches: Sequence[MicroBatch], temperature: float) -> PassResult:
        """Computes teacher log-probabilities with the teacher at `index`."""
        teacher, result = self._teachers[index], PassResult()

        def finish(batch: TokenBatch, hidden: Tensor) -> None:
            logprobs = self._estimator.teacher_logprobs(teacher.model.head_inputs(hidden, batch), index, temperature)
            if batch.mesh.tensor.rank == batch.mesh.context.rank == 0:
                result.add(PassResult(teacher_logprobs=logprobs))

        teacher.weights.reload()
        with torch.no_grad(), using_groups(teacher.groups):
            run_pipeline(teacher.model, batches, finish, forward_only=True)
        self._move_to_host(teacher.weights)
        return result

    @contextmanager
    def heads_on_device(self) -> Iterator[None]:
        """The policy's training passes need the teachers' heads."""
        self._heads.reload()
        yield
        self._heads.offload()

    def _head(self, spec: PolicySpec) -> Tensor:
        """Reads a teacher's head again from its files, sharded over the policy's tensor ranks."""
        model, axis = spec.model.architecture, self._student.builder.mesh.tensor
        (weight,) = (w for w in spec.model.outline[None] if w.name == (EMBEDDING if model.tied_head else HEAD))
        size = model.vocab_size // axis.size
        region = slice(axis.rank * size, (axis.rank + 1) * size), slice(0, model.hidden_size)
        dtype = getattr(torch, spec.config.precision)
        return spec.initial_value(weight, self._device, region).to(self._device, dtype, copy=True)

    def _move_to_host(self, tensors: Offloader) -> None:
        tensors.offload()
        if self._device.type == "cuda" and self._student.builder.config.empty_unused_memory_level:
            torch.cuda.empty_cache()


class _Teacher:
    def __init__(self, spec: PolicySpec, device: torch.device, groups: dict[str, Any]) -> None:
        self.spec, self.groups = spec, groups
        with using_groups(groups):
            self.model = build_model(spec, device)
        for shard in bind(self.model, [replace(weight, role=Role.FROZEN) for weight in spec.model.weights]):
            shard.data.copy_(spec.initial_value(shard.weight, device, shard.region))
        self.weights = Offloader(self.model.parameters(), constant=True)
        self.weights.offload()
