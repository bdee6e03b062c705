"""INT4 and MXFP4 without AMX: vLLM creates and loads the parameters, and plain torch multiplies by them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.kernels.linear.mixed_precision.cpu import CPUWNA16LinearKernel
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.fused_moe.oracle import int_wna16

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def install() -> None:
    CPUWNA16LinearKernel.can_implement = classmethod(lambda kernel, config: (True, None))
    CPUWNA16LinearKernel.process_weights_after_loading = lambda kernel, layer: None
    CPUWNA16LinearKernel.apply_weights = _linear
    for kernel in (cpu_moe.CPUExpertsInt4, cpu_moe.CPUExpertsMxfp4):
        kernel._supports_current_device = staticmethod(lambda: True)
    cpu_moe.CPUExpertsInt4._supports_quant_scheme = staticmethod(lambda weights, activations: True)
    cpu_moe.prepare_mxfp4_moe_layer_for_cpu = lambda *tensors: tensors
    int_wna16._process_weights_cpu = _as_loaded


def dequantised(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    octets = values.data.view(torch.uint8)
    codes = torch.stack([octets & 15, octets >> 4], -1).flatten(-2).long()
    if values.dtype == torch.int32:
        return ((codes - 8) * scales.float().repeat_interleave(32, -1)).to(dtype)
    return (torch.cat([_E2M1, -_E2M1])[codes] * (scales.float() - 127).exp2().repeat_interleave(32, -1)).to(dtype)


def _as_loaded(config: Any, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    """vLLM wants zero points here, which a symmetric form does not use."""
    return *tensors[:4], torch.zeros(1), torch.zeros(1), *tensors[6:]


def _linear(kernel: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, dequantised(layer.weight_packed, layer.weight_scale, x.dtype), bias)
