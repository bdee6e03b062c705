"""Full training with torch's FSDP: a rank has some rows of each parameter, in float32, and gathers layers in turn.

FSDP puts its own parameters into the model. The weight table's shards stay bound to the original ones, and each of
those has memory on one replica. That replica serves refits and saves, which so need no collective.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.planning.fsdp import keepers, rows_of
from nemo_rl.policy.compat.optimizer import ParameterSlice
from nemo_rl.policy.layers.transformer import Transformer
from nemo_rl.policy.optim.clipping import clip, global_norm
from nemo_rl.policy.optim.optimizer import Optimizer, holds_vectors
from nemo_rl.policy.shards import KEPT, Shard


class FsdpOptimizer(Optimizer):
    def __init__(self, model: Transformer, shards: Sequence[Shard], config: MegatronConfig) -> None:
        self._replicas = replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
        settings, self._mesh, self._device = config.optimizer, model.builder.mesh, model.builder.device
        self._max_norm = settings.clip_grad
        self._shards: dict[nn.Parameter, list[Shard]] = {}
        for shard in shards:
            assert shard.parameter.requires_grad and shard.parameter.dtype == model.builder.dtype
            self._shards.setdefault(shard.parameter, []).append(shard)
        for parameter, keeper in zip(
            self._shards, keepers([p.numel() for p in self._shards], replicas.size()), strict=True
        ):
            vars(parameter)[KEPT] = keeper == replicas.rank()
            _set_memory(parameter, keeper == replicas.rank())

        names = {parameter: name for name, parameter in model.named_parameters()}
        self._units = _shard_model(model, replicas, config)
        self._sharded: dict[nn.Parameter, Any] = {p: model.get_parameter(names[p]) for p in self._shards}
        adam = {"betas": (settings.adam_beta1, settings.adam_beta2), "eps": settings.adam_eps}
        groups = [adam | {"wd_mult": 1.0}, adam | {"wd_mult": 0.0}]
        slices = []
        for parameter, sharded in self._sharded.items():
            if rows := rows_of(len(parameter), replicas.rank(), replicas.size()):
                width, main = parameter.numel() // len(parameter), sharded.detach().to_local().data.view(-1)
                span = range(rows.start * width, rows.stop * width)
                assert len(span) == len(main)
                slices.append(ParameterSlice(parameter, span, main, groups[holds_vectors(parameter)]))
        super().__init__(groups, slices, config, is_sharded=True, passes_read_masters=True)

    @property
    def weights(self) -> list[Tensor]:
        return [part.main for part in self._slices]

    @property
    def whole_copies(self) -> list[Tensor]:
        return [parameter.data for parameter in self._shards if vars(parameter)[KEPT]]

    def loading(self, shards: Sequence[Shard]) -> Iterator[Shard]:
        slices = {part.parameter: part for part in self._slices}
        for parameter in dict.fromkeys(shard.parameter for shard in shards):
            part, is_kept = slices.get(parameter), vars(parameter)[KEPT]
            if part or is_kept:
                _set_memory(parameter, True)
                yield from self._shards[parameter]
                if part:
                    part.main.copy_(parameter.data.view(-1)[part.span.start : part.span.stop])
                _set_memory(parameter, is_kept)

    def finish_pass(self) -> None:
        """After a pass without gradients, FSDP would keep the embedding and the head gathered, to go stale."""
        for unit in self._units:
            unit.reshard()

    def reduce_gradients(self) -> None:
        """FSDP has summed over replicas. A tensor rank has the gradient of an unsplit weight for only its tokens."""
        for part in self._slices:
            part.main.grad = self._sharded[part.parameter].grad.to_local().view(-1)
        partial = [part.gradient for part in self._slices if vars(part.parameter)["sequence_parallel"]]
        if partial and self._mesh.tensor.size > 1:
            dist.all_reduce(total := torch.cat(partial), group=self._mesh.tensor.group)
            torch._foreach_copy_(partial, list(total.split([len(gradient) for gradient in partial])))

    def _apply(self) -> float:
        counted = (part for part in self._slices if not self._shards[part.parameter][0].is_duplicate(self._mesh))
        norm = global_norm((part.gradient for part in counted), self._device)
        if math.isfinite(norm):
            for part in self._slices:
                clip(part.gradient, norm, self._max_norm)
            self._update_weights()
            self._refresh_whole_copies()
        for tensor in (*self.weights, *self._sharded.values()):
            tensor.grad = None
        return norm

    def _refresh_whole_copies(self) -> None:
        replicas, mains = self._replicas, {part.parameter: part.main for part in self._slices}
        for parameter in self._shards:
            rows = len(rows_of(len(parameter), 0, replicas.size()))  # the last replicas may have fewer
            gathered = parameter.data.new_empty(replicas.size(), rows * parameter.numel() // len(parameter))
            if (main := mains.get(parameter)) is not None:
                gathered[replicas.rank(), : len(main)] = main
            dist.all_gather_into_tensor(gathered.view(-1), gathered[replicas.rank()], group=replicas)
            if vars(parameter)[KEPT]:
                parameter.data.view(-1).copy_(gathered.view(-1)[: parameter.numel()])


def _shard_model(model: Transformer, replicas: dist.ProcessGroup, config: MegatronConfig) -> list[Any]:
    """Each layer is a unit. The last unit is the model itself, with the embedding and the head."""
    dtype, in_float32 = model.builder.dtype, config.distributed_data_parallel_config.grad_reduce_in_fp32
    precision = MixedPrecisionPolicy(dtype, torch.float32 if in_float32 else dtype, cast_forward_inputs=False)
    mesh, units = DeviceMesh.from_group(replicas, model.builder.device.type), list[Any]()
    for unit in list[nn.Module]([*model.layers.values(), model]):
        for module in unit.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if KEPT in vars(parameter):
                    module.register_parameter(name, nn.Parameter(torch.zeros_like(parameter, dtype=torch.float32)))
        # The head is used after the model's `forward` has returned.
        units.append(fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=unit is not model))
        units[-1].set_gradient_divide_factor(1.0)  # a loss brings its own denominator
        units[-1].set_force_sum_reduction_for_comms(True)
    for unit, following in pairwise([model, *units[:-1]]):
        unit.set_modules_to_forward_prefetch([following])
    return units


def _set_memory(parameter: nn.Parameter, has_memory: bool) -> None:
    if parameter.untyped_storage().nbytes() != parameter.nbytes * has_memory:
        parameter.untyped_storage().resize_(parameter.nbytes * has_memory)
