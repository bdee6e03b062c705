"""FP8 products on Hopper, through the copy of DeepGEMM that vLLM ships."""

from typing import Any

import torch
from torch import Tensor
from vllm.third_party import deep_gemm

from nemo_rl.kernels.fp8_triton import Operand, quantise_activations, quantise_weights
from nemo_rl.models.fp8 import BLOCK

_BY_COLUMNS = 1, 1, BLOCK  # DeepGEMM's name for two operands that both have a scale for every 128 summed values


def fp8_product_fused(x: Tensor, weight: Tensor, ends: Tensor | None, router_weights: Tensor | None) -> Tensor:
    trains_weight = weight.requires_grad and torch.is_grad_enabled()
    return _DeepGemmProduct.apply(x, weight, ends, router_weights, trains_weight)


class _DeepGemmProduct(torch.autograd.Function):
    """Keeps the input in FP8. The weight is quantised again, or each micro-batch in a pipeline would keep a copy."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, ends: Tensor | None, router_weights: Tensor | None, trains_weight: bool
    ) -> Tensor:
        experts = None
        if ends is not None:
            tokens = torch.arange(len(x), dtype=ends.dtype, device=x.device)
            experts = torch.searchsorted(ends, tokens, right=True, out_int32=True)
        rows, columns = quantise_activations(x, True, trains_weight, experts, ends, router_weights)
        ctx.save_for_backward(weight, experts, ends, *(columns or ()))
        ctx.total = vars(weight).get("main_grad")  # Megatron's sum over micro-batches
        assert rows
        return _multiply(rows, quantise_weights(weight, transposed=False), experts)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        weight, experts, ends, *inputs = ctx.saved_tensors
        rows, columns = quantise_activations(d_out, ctx.needs_input_grad[0], bool(inputs), experts, ends)
        d_x = _multiply(rows, quantise_weights(weight, transposed=True), experts) if rows else None
        d_weight = None
        if columns and ctx.total is not None and ctx.total.dtype == torch.float32:
            _accumulate(columns, tuple(inputs), ends, ctx.total)
        elif columns:
            _accumulate(columns, tuple(inputs), ends, d_weight := torch.zeros_like(weight, dtype=torch.float32))
        return d_x, d_weight, None, None, None


def _multiply(rows: Operand, weights: Operand, experts: Tensor | None) -> Tensor:
    out = rows[0].new_empty(len(rows[0]), weights[0].shape[-2], dtype=torch.bfloat16)
    if experts is None:
        deep_gemm.fp8_gemm_nt(rows, weights, out)
    else:
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(rows, weights, out, experts)
    return out


def _accumulate(d_out: Operand, x: Operand, ends: Tensor | None, total: Tensor) -> None:
    """Adds the weight's gradient to `total`."""
    if ends is None:
        deep_gemm.fp8_gemm_nt(d_out, x, total, c=total, recipe=_BY_COLUMNS, compiled_dims="mn")
        return
    # The kernel reads the true counts on the device. The host needs only their sum, so it is not made to wait for them.
    blocks = x[0].shape[1] // BLOCK
    even = [(blocks + expert) // len(ends) * BLOCK for expert in range(len(ends))]
    counts = ends.diff(prepend=ends.new_zeros(1))
    operands = ((values.flatten(), scales) for values, scales in (d_out, x))
    deep_gemm.k_grouped_fp8_gemm_nt_contiguous(*operands, total, even, counts, total, _BY_COLUMNS)
