"""Lets megatron-core run on CPU ranks. Only a policy process without a GPU installs this.

torch's own factories are left alone: wrapping them breaks transformers' loading on the meta device, silently.
"""

import importlib
import sys
from functools import cache
from typing import Any
from unittest.mock import Mock

import torch

_HARD_CODE_CUDA = ("pipeline_parallel.schedules", "optimizer.optimizer", "optimizer.clip_grads", "utils")


class _TorchWithoutGpu:
    """Stands in for `torch` in the Megatron modules that hard-code `device="cuda"`."""

    def __getattr__(self, name: str) -> Any:
        real = getattr(torch, name)
        if name in ("zeros", "tensor"):
            return lambda *args, **kwargs: real(*args, **kwargs | {"device": "cpu"})
        return real


def _type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Megatron's optimizers tell a precision by comparing `type()` with "torch.cuda.FloatTensor" and the like."""
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    from_optimizer = sys._getframe(1).f_globals["__name__"].startswith("megatron.core.optimizer")
    return result.replace("torch.", "torch.cuda.") if from_optimizer and isinstance(result, str) else result


@cache
def run_megatron_on_cpu() -> None:
    for name in _HARD_CODE_CUDA:
        vars(importlib.import_module(f"megatron.core.{name}"))["torch"] = _TorchWithoutGpu()

    # Megatron forks the GPU's generator around sequence-parallel regions. Nothing draws from it: dropout is 0.
    generator, stream = torch.Generator(), Mock(spec=["wait_stream", "synchronize"])
    vars(importlib.import_module("megatron.core.tensor_parallel.random")).update(
        _get_cuda_rng_state=lambda *args, **kwargs: generator.get_state(),
        _set_cuda_rng_state=lambda state, *args, **kwargs: generator.set_state(state),
    )
    vars(torch.cuda).update(
        current_device=lambda: torch.device("cpu"),
        current_stream=lambda device=None: stream,
        synchronize=lambda device=None: None,
        is_current_stream_capturing=lambda: False,
        manual_seed=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
    )
    torch.Tensor.type = _type_name  # type: ignore[method-assign, assignment]
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor  # type: ignore[method-assign]
