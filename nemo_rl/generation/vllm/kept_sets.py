"""The kept sets of top-k and top-p, which vLLM calls sampling masks.

vLLM bounds their size by refusing a request that is greedy or has no top-k. We bound it in the workers instead, so
that top-p alone has kept sets too, and validation may sample in any way.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from vllm.platforms import current_platform


@cache
def limit_in_worker(limit: int) -> None:
    """Empties each set of more than `limit` tokens, before vLLM lists its tokens."""
    if current_platform.is_cpu() and current_platform.uses_standalone_cpu_model_runner():
        from vllm.v1.worker.cpu.sampler import CPUSamplingMaskTensors as Masks
    else:
        from vllm.v1.worker.gpu.sample.output import SamplingMaskTensors as Masks
    as_lists: Callable[..., Any] = Masks.tolists

    def limited(masks: Any, *arguments: Any) -> Any:
        return as_lists(masks._replace(counts=masks.counts * (masks.counts <= limit)), *arguments)

    Masks.tolists = limited
