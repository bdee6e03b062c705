"""Block FP8 without AMX: vLLM creates and loads the parameters, and plain torch multiplies by them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel
from vllm.model_executor.layers.fused_moe.experts import cpu_moe


def install() -> None:
    CPUFp8BlockScaledMMKernel.is_supported = classmethod(lambda kernel, compute_capability=None: (True, None))
    CPUFp8BlockScaledMMKernel.process_weights_after_loading = lambda kernel, layer: None
    CPUFp8BlockScaledMMKernel.apply_weights = _linear
    cpu_moe.CPUExpertsFp8._supports_current_device = staticmethod(lambda: True)
    cpu_moe.prepare_fp8_moe_layer_for_cpu = lambda gate_up, down: (gate_up, down)


def dequantised(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    each = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)
    return (values.float() * each[..., : values.shape[-2], : values.shape[-1]]).to(dtype)


def _linear(kernel: Any, layer: Any, x: Tensor, bias: Tensor | None = None, **unused: Any) -> Tensor:
    return F.linear(x, dequantised(layer.weight, layer.weight_scale_inv, x.dtype), bias)
