"""vLLM's CPU experts are repacked once, at the first load, so a refit would write over the packed layout.

Here they keep the checkpoint's layout and are packed for each call, which only tiny models can afford.
"""

from typing import Any

from torch import Tensor
from vllm._cpu_ops import cpu_prepack_moe_weight
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.v1.worker.cpu_worker import CPUWorker

_apply_packed = CPUUnquantizedExperts.apply


def _leave_unpacked(experts: Any, layer: Any) -> None:
    experts._use_zentorch = False


def _pack_and_apply(experts: Any, output: Tensor, hidden_states: Tensor, w1: Tensor, w2: Tensor, **rest: Any) -> Any:
    packed = (cpu_prepack_moe_weight(weight, experts.isa) for weight in (w1, w2))
    return _apply_packed(experts, output, hidden_states, *packed, **rest)


CPUUnquantizedExperts.process_weights_after_loading = _leave_unpacked
CPUUnquantizedExperts.apply = _pack_and_apply


class RefittableWorker(CPUWorker):
    """Naming it makes each worker process import this module."""
