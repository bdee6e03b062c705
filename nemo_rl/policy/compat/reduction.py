"""Hooks into Megatron's gradient accumulation and data-parallel reduction, which have no extension points."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from nemo_rl.policy.layers.mesh import Axis


def gradient_buckets(module: Any) -> list[tuple[Tensor, Axis]]:
    """Each gradient bucket with its replicas, among which the distributed optimizer slices it evenly, in order."""
    buffers = module.buffers + module.expert_parallel_buffers
    return [(bucket.grad_data, Axis.of(buffer.data_parallel_group)) for buffer in buffers for bucket in buffer.buckets]


def replace_sum_over_replicas(module: Any, function: Callable[[], None]) -> None:
    """`finalize_model_grads` calls `function`, and then sums over tensor ranks and over the embedding's stages."""
    vars(module)["finish_grad_sync"] = lambda force_all_reduce: function()


def fuse_sum_over_micro_batches(module: Any) -> None:
    """Accumulates gradients with our GPU kernel. Megatron's hook runs after ours, and finds nothing left to add."""
    from nemo_rl.kernels.accumulation_triton import accumulate

    def add(parameter: Any) -> None:
        if parameter.grad is not None:
            accumulate(parameter.main_grad, parameter.grad)
            parameter.grad = None

    for parameter in module.params_with_grad:
        if parameter.main_grad.dtype != parameter.dtype:
            parameter.register_post_accumulate_grad_hook(add)
