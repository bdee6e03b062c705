"""Hooks into Megatron's gradient accumulation and data-parallel reduction, which have no extension points."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

from torch import Tensor, nn
from torch.profiler import record_function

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


class Overlap:
    """Runs the collectives of DDP's buckets beside computation. The model says when it reaches each layer.

    DDP's own triggers do not fit. It waits for a weight in its module's forward hook, and our layers read weights
    without calling their modules. It reduces a bucket once each gradient has come as often as in the first step, and
    refuses a gradient that a kernel has already added.
    """

    def __init__(self, module: Any, first_uses: Mapping[nn.Parameter, int]) -> None:
        """`first_uses` has the layer that first reads each parameter, which is the last to add to its gradient."""
        self._config = module.ddp_config  # the buckets keep this one, so their collectives stay asynchronous
        module.ddp_config = replace(self._config, overlap_grad_reduce=False)
        if self._config.overlap_param_gather:
            module.disable_forward_pre_hook(param_sync=False)
        groups = module.bucket_groups + module.expert_parallel_bucket_groups
        by_layer = ((min(first_uses[parameter] for parameter in group.params), group) for group in groups)
        self._buckets = sorted(by_layer, key=itemgetter(0))
        self._arriving: deque[tuple[int, Any]] = deque()
        self._unreduced: list[tuple[int, Any]] = []
        for group in groups:
            for parameter in group.params:
                parameter.register_post_accumulate_grad_hook(partial(_refuse_late_gradient, weakref.ref(group)))

    def start_gather(self) -> None:
        """Starts all buckets at once, so that waiting for one is no collective, and one rank may do it alone."""
        if self._config.overlap_param_gather:
            with record_function("parameter gathering"):
                for _, group in self._buckets:
                    group.start_param_sync()
            self._arriving.extend(self._buckets)

    def wait_for_weights(self, layer: float = math.inf) -> bool:
        """Waits for those of this layer and the earlier ones. Returns whether any were on their way."""
        waits = bool(self._arriving)
        while self._arriving and self._arriving[0][0] <= layer:
            self._arriving.popleft()[1].finish_param_sync(skip_next_bucket_dispatch=True)
        return waits

    def expect_last_backward(self) -> None:
        self._unreduced = list(self._buckets) if self._config.overlap_grad_reduce else []

    def start_reduction(self, layer: float = -math.inf) -> None:
        """The last backward pass has left this layer. All replicas get here in the same order."""
        while self._unreduced and self._unreduced[-1][0] >= layer:
            with record_function("gradient reduction"):
                self._unreduced.pop()[1].start_grad_sync()

    def before_layer(self, layer: int, hidden: Tensor, is_last_micro_batch: bool) -> Tensor:
        self.wait_for_weights(layer)
        if is_last_micro_batch and self._unreduced and hidden.requires_grad:
            hidden = hidden.view_as(hidden)  # autograd runs every later node before this one
            hidden.register_hook(lambda _: self.start_reduction(layer))
        return hidden


def _refuse_late_gradient(group: Callable[[], Any], parameter: nn.Parameter) -> None:
    assert group().grad_reduce_handle is None, "a gradient came after the last backward pass had left its layer"
