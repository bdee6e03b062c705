"""Plain-torch experts for vLLM on a CPU.

Its own kernel repacks the weights once, at the first load, so a refit would corrupt them. It also ignores the expert
map, and crashes under expert parallelism.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.v1.worker.cpu_worker import CPUWorker


def _apply(
    experts: Any,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    **settings: Any,
) -> None:
    assert settings["activation"].value == "silu" and not settings["apply_router_weight_on_input"]
    local_ids = topk_ids if expert_map is None else expert_map[topk_ids.long()]
    total = hidden_states.new_zeros(output.shape)  # vLLM may pass the input as the output too
    for expert, (gate_up, down) in enumerate(zip(w1, w2, strict=True)):
        rows, choices = (local_ids == expert).nonzero(as_tuple=True)
        gate, up = F.linear(hidden_states[rows], gate_up).chunk(2, 1)
        total[rows] += F.linear(F.silu(gate) * up, down) * topk_weights[rows, choices, None]
    output.copy_(total)


CPUUnquantizedExperts.process_weights_after_loading = lambda experts, layer: None
CPUUnquantizedExperts.apply = _apply


class RefittableWorker(CPUWorker):
    """Naming it makes each worker process import this module."""
