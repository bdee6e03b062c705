"""Megatron's kernels for sparse attention, with the arguments of `attend_gathered`."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.megatron import SPARSE_KERNEL

_PACKAGES = {"tilelang": ["tilelang"], "cudnn": ["cudnn", "flash_mla"]}


def megatron_kernel(name: str) -> Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]:
    if missing := [package for package in _PACKAGES[name] if not find_spec(package)]:
        raise refuse(SPARSE_KERNEL, f"{name} needs {' and '.join(missing)}.", "Install that, or use triton.")
    module = import_module(f"megatron.core.transformer.experimental_attention_variant.dsa_{name}_kernels")

    def attend(query: Tensor, query_rope: Tensor, latents: Tensor, indices: Tensor, scale: float) -> Tensor:
        whole = torch.cat([query, query_rope], 2)
        out: Tensor | None = module.run_fused_absorbed_sparse_attention(
            whole[:, None], latents[:, None, None], indices[None], scale, query.shape[2]
        )
        if out is None:  # where Megatron's own layer would fall back to plain torch
            cause = f"Megatron's {name} kernel declines {query.shape[1]} heads a rank in {query.dtype} on this device."
            raise refuse(SPARSE_KERNEL, cause, "Use triton.")
        return out[:, 0]

    return attend
