"""An adapter's gradients and AdamW. They are outside Megatron's buffers, which the frozen base therefore lacks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.distributed.offloading import Offloader
from nemo_rl.policy.compat.adam import Ownership
from nemo_rl.policy.layers.mesh import Axis
from nemo_rl.policy.layers.transformer import Transformer
from nemo_rl.policy.optim.optimizer import Optimizer
from nemo_rl.policy.shards import Shard


@dataclass(frozen=True)
class _Bucket:
    """The gradients of factors that have their replicas along the same axes."""

    gradients: Tensor
    axes: list[Axis]

    @property
    def is_counted(self) -> bool:
        return not any(axis.rank for axis in self.axes)


class AdapterOptimizer(Optimizer):
    def __init__(self, model: Transformer, factors: Sequence[Shard], config: MegatronConfig) -> None:
        mesh, settings, self._device = model.blueprint.mesh, config.optimizer, model.blueprint.device
        self.module, self._clip = model, settings.clip_grad or math.inf
        kinds = {s.parameter: (s.weight.expert is not None, s.weight.split is None) for s in factors}
        replicas = {
            False: (parallel_state.get_data_parallel_group(with_context_parallel=True), mesh.tensor),
            True: (parallel_state.get_expert_data_parallel_group(), mesh.expert_tensor),
        }
        self._buckets = []
        self.counted = set[nn.Parameter]()  # this rank is their first replica, so they enter its part of a norm
        for of_experts, is_whole in sorted(set(kinds.values())):
            data, tensor = replicas[of_experts]
            own = [parameter for parameter, kind in kinds.items() if kind == (of_experts, is_whole)]
            self._buckets.append(_Bucket(_flat_gradients(own), [Axis.of(data), *[tensor] * is_whole]))
            self.counted.update(own if self._buckets[-1].is_counted else ())
        self._adam = torch.optim.AdamW(
            [{"params": list(kinds)}], betas=(settings.adam_beta1, settings.adam_beta2), eps=settings.adam_eps
        )
        owned = [Ownership(parameter, range(parameter.numel()), parameter, self._adam) for parameter in kinds]
        super().__init__(self._adam, owned, config, is_sharded=False)

    def reduce_gradients(self) -> None:
        for bucket in self._buckets:
            for axis in (own for own in bucket.axes if own.size > 1):
                dist.all_reduce(bucket.gradients, group=axis.group)

    def clear_gradients(self) -> None:
        for bucket in self._buckets:
            bucket.gradients.zero_()

    def discard_moments(self) -> None:
        """For a caller that takes the gradients away, and never steps."""
        self._adam.state.clear()
        self.state.clear()
        self.resident = Offloader(())

    def _apply(self) -> float:
        squares = torch.zeros(1, dtype=torch.float64, device=self._device)
        for bucket in self._buckets:
            if bucket.is_counted:
                squares += torch.linalg.vector_norm(bucket.gradients, dtype=torch.float64).square()
        dist.all_reduce(squares)
        norm = float(squares.sqrt())
        for bucket in self._buckets if norm > self._clip else ():
            bucket.gradients.mul_(self._clip / (norm + 1e-6))
        if math.isfinite(norm):
            self._adam.step()
        self.clear_gradients()
        return norm


def _flat_gradients(parameters: list[nn.Parameter]) -> Tensor:
    sizes = [parameter.numel() for parameter in parameters]
    flat = parameters[0].new_zeros(sum(sizes))
    for parameter, own in zip(parameters, flat.split(sizes), strict=True):
        parameter.grad = own.view_as(parameter)
    return flat
