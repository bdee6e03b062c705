"""SwiGLU and the router's weights in one pass, which saves only its inputs for the backward pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.tiles_triton import padded


@triton.jit
def _forward(GateUp, Weights, Out, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    weight = 1.0 if Weights is None else tl.load(Weights + row)
    for start in range(0, SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        gate = tl.load(GateUp + row * 2 * SIZE + columns, columns < SIZE, 0.0).to(tl.float32)
        up = tl.load(GateUp + row * 2 * SIZE + SIZE + columns, columns < SIZE, 0.0).to(tl.float32)
        tl.store(Out + row * SIZE + columns, gate * tl.sigmoid(gate) * up * weight, columns < SIZE)


@triton.jit
def _backward(GateUp, Weights, DOut, DGateUp, DWeights, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    weight = 1.0 if Weights is None else tl.load(Weights + row)
    d_weight = tl.zeros([BLOCK], tl.float32)
    for start in range(0, SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        gates, inside = row * 2 * SIZE + columns, columns < SIZE
        gate = tl.load(GateUp + gates, inside, 0.0).to(tl.float32)
        up = tl.load(GateUp + SIZE + gates, inside, 0.0).to(tl.float32)
        d_out = tl.load(DOut + row * SIZE + columns, inside, 0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        tl.store(DGateUp + gates, d_out * weight * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
        tl.store(DGateUp + SIZE + gates, d_out * weight * gate * sigmoid, inside)
        d_weight += d_out * gate * sigmoid * up
    if Weights is not None:
        tl.store(DWeights + row, tl.sum(d_weight))


def _run(kernel: Any, gate_up: Tensor, *others: Tensor | None) -> None:
    size = gate_up.shape[1] // 2
    kernel[len(gate_up),](gate_up, *others, size, min(2048, padded(size)), num_warps=8)


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, weights: Tensor | None) -> Tensor:
        out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        _run(_forward, gate_up, weights, out)
        ctx.save_for_backward(gate_up, weights)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        gate_up, weights = ctx.saved_tensors
        gradients = torch.empty_like(gate_up), None if weights is None else torch.empty_like(weights)
        _run(_backward, gate_up, weights, d_out.contiguous(), *gradients)
        return gradients


def swiglu_fused(gate_up: Tensor, weights: Tensor | None = None) -> Tensor:
    return _Swiglu.apply(gate_up.contiguous(), None if weights is None else weights.contiguous())
