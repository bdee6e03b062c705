"""Plain-torch experts for vLLM on a CPU.

Its own kernel repacks the weights once, at the first load, so a refit would corrupt them. It also ignores the expert
map, crashes under expert parallelism, and has no adapters.
"""

from contextlib import suppress
from copy import copy
from types import SimpleNamespace
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from vllm.lora.layers import FusedMoEWithLoRA
from vllm.model_executor.layers.activation import SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as methods
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import (
    CPUExpertsFp8,
    CPUExpertsInt4,
    CPUExpertsMxfp4,
    CPUUnquantizedExperts,
)
from vllm.model_executor.layers.fused_moe.oracle.unquantized import select_unquantized_moe_backend

from vllm_on_cpu import four_bits, fp8

_GPT_OSS = SimpleNamespace(alpha=1.702, limit=7.0)
_ACTIVATIONS = ("silu", "swigluoai", "relu2_no_mul")
_check_config = FusedMoEConfig.__post_init__


def install() -> None:
    CPUUnquantizedExperts.process_weights_after_loading = lambda experts, layer: None
    for kernel in (CPUUnquantizedExperts, CPUExpertsFp8, CPUExpertsInt4, CPUExpertsMxfp4):
        kernel.apply, kernel.supports_lora, kernel._lora_context = _apply, staticmethod(lambda: True), None
        kernel.set_lora_context = lambda experts, layer: setattr(experts, "_lora_context", layer)
    FusedMoEWithLoRA.set_mapping = lambda layer, punica: layer._moe_kernel.fused_experts.set_lora_context(layer)
    methods.select_unquantized_moe_backend = _as_without_adapters
    CPUUnquantizedExperts._supports_no_act_and_mul = staticmethod(lambda: True)
    CPUUnquantizedExperts._supports_activation = staticmethod(lambda activation: activation.value in _ACTIVATIONS)
    FusedMoEConfig.__post_init__ = _allowing_no_gate


def _allowing_no_gate(config: Any) -> None:
    """The last of its checks refuses experts without a gate on a CPU."""
    with suppress(NotImplementedError):
        _check_config(config)


def _as_without_adapters(moe_config: Any) -> Any:
    """With adapters, vLLM would insist on Triton."""
    moe_config = copy(moe_config)
    moe_config.is_lora_enabled = False
    return select_unquantized_moe_backend(moe_config)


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
    activation = settings["activation"].value
    assert activation in _ACTIVATIONS and not settings["apply_router_weight_on_input"]
    if experts.w1_scale is not None:
        dequantised = fp8.dequantised if isinstance(experts, CPUExpertsFp8) else four_bits.dequantised
        w1, w2 = (dequantised(*own, output.dtype) for own in ((w1, experts.w1_scale), (w2, experts.w2_scale)))
    *inner, w2 = *w1.chunk(1 if activation == "relu2_no_mul" else 2, 1), w2
    if layer := experts._lora_context:  # every request here has the adapter in the first slot
        *inner, w2 = (
            matrices.float() + b[0].float() @ a[0].float()
            for matrices, a, b in zip(
                (*inner, w2),
                layer.w13_lora_a_stacked + layer.w2_lora_a_stacked,
                layer.w13_lora_b_stacked + layer.w2_lora_b_stacked,
                strict=True,
            )
        )
    local_ids = topk_ids if expert_map is None else expert_map[topk_ids.long()]
    x = hidden_states.to(w2.dtype)
    total = x.new_zeros(output.shape)  # vLLM may pass the input as the output too
    for expert, (*gate, up, down) in enumerate(zip(*inner, w2, strict=True)):
        rows, choices = (local_ids == expert).nonzero(as_tuple=True)
        if activation == "silu":
            out = F.linear(F.silu(F.linear(x[rows], *gate)) * F.linear(x[rows], up), down)
        elif activation == "relu2_no_mul":
            out = F.linear(F.linear(x[rows], up).relu().square(), down)
        else:
            first, second = (bias[expert].to(x.dtype) for bias in (experts.w1_bias, experts.w2_bias))
            units = SwigluOAIAndMul.forward_native(_GPT_OSS, F.linear(x[rows], w1[expert], first))
            out = F.linear(units, down, second)
        total[rows] += out * topk_weights[rows, choices, None]
    output.copy_(total)
