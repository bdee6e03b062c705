"""Megatron's sum of gradients over data-parallel replicas, which takes no function of ours."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from nemo_rl.policy.layers.mesh import Axis


def gradient_buckets(module: Any) -> list[tuple[Tensor, Axis]]:
    """Each with its replicas. The distributed optimizer gives those equal slices of it, in their order."""
    buffers = module.buffers + module.expert_parallel_buffers
    return [(bucket.grad_data, Axis.of(buffer.data_parallel_group)) for buffer in buffers for bucket in buffer.buckets]


def replace_sum_over_replicas(module: Any, function: Callable[[], None]) -> None:
    """`finalize_model_grads` calls it, and then sums over tensor ranks and over the embedding's stages."""
    vars(module)["finish_grad_sync"] = lambda force_all_reduce: function()
