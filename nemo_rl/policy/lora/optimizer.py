"""LoRA's optimizer. Its gradients are outside Megatron's buffers, so the frozen base needs no buffers."""

import math
from collections.abc import Sequence

import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.distributed.offloading import Offloader
from nemo_rl.policy.compat.optimizer import ParameterSlice
from nemo_rl.policy.layers.mesh import Axis
from nemo_rl.policy.layers.transformer import Transformer
from nemo_rl.policy.optim.clipping import clip, global_norm
from nemo_rl.policy.optim.optimizer import Optimizer
from nemo_rl.policy.shards import Shard


class AdapterOptimizer(Optimizer):
    def __init__(self, model: Transformer, factors: Sequence[Shard], config: MegatronConfig) -> None:
        mesh, settings = model.builder.mesh, config.optimizer
        self._device, self._max_norm = model.builder.device, settings.clip_grad
        kinds = {s.parameter: (s.weight.expert is not None, s.weight.split is None) for s in factors}
        replicas = {
            False: (parallel_state.get_data_parallel_group(with_context_parallel=True), mesh.tensor),
            True: (parallel_state.get_expert_data_parallel_group(), mesh.expert_tensor),
        }
        self._buckets: list[tuple[Tensor, list[Axis]]] = []  # flat gradients, and the axes of their replicas
        self.first_replicas = set[nn.Parameter]()  # the parameters that this rank counts in a norm, and saves
        for is_expert, is_whole in sorted(set(kinds.values())):
            data, tensor = replicas[is_expert]
            parameters = [parameter for parameter, kind in kinds.items() if kind == (is_expert, is_whole)]
            axes = [Axis.of(data), *[tensor] * is_whole]
            self._buckets.append((_flat_gradients(parameters), axes))
            self.first_replicas.update(() if any(axis.rank for axis in axes) else parameters)
        group = {"betas": (settings.adam_beta1, settings.adam_beta2), "eps": settings.adam_eps}
        slices = [ParameterSlice(parameter, range(parameter.numel()), parameter, group) for parameter in kinds]
        super().__init__([group], slices, config, is_sharded=False)

    @property
    def weights(self) -> list[Tensor]:
        return [part.parameter.data for part in self._slices]

    def reduce_gradients(self) -> None:
        for gradients, axes in self._buckets:
            for axis in (a for a in axes if a.size > 1):
                dist.all_reduce(gradients, group=axis.group)

    def clear_gradients(self) -> None:
        for gradients, _ in self._buckets:
            gradients.zero_()

    def discard_moments(self) -> None:
        """Frees the optimizer's state, for a caller that takes the gradients and never calls `step`."""
        self.state.clear()
        self.resident = Offloader(())

    def _apply(self) -> float:
        counted = (gradients for gradients, axes in self._buckets if not any(axis.rank for axis in axes))
        norm = global_norm(counted, self._device)
        if math.isfinite(norm):
            for gradients, _ in self._buckets:
                clip(gradients, norm, self._max_norm)
            self._update_weights()
        self.clear_gradients()
        return norm


def _flat_gradients(parameters: list[nn.Parameter]) -> Tensor:
    sizes = [parameter.numel() for parameter in parameters]
    flat = parameters[0].new_zeros(sum(sizes))
    for parameter, gradient in zip(parameters, flat.split(sizes), strict=True):
        parameter.grad = gradient.view_as(parameter)
    return flat
