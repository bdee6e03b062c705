"""The log-probability terms of a slice of logits, and their gradient, with no float32 copy of the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


@triton.jit(do_not_specialize=["num_rows"])
def _terms(Logits, Columns, Out, scale, num_rows, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    Logits += row * width
    peak, total = tl.full([], -1e30, tl.float32), tl.zeros([], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = tl.load(Logits + columns, columns < width, float("-inf")).to(tl.float32) * scale
        new_peak = tl.maximum(peak, tl.max(logits))
        peak, total = new_peak, total * tl.exp(peak - new_peak) + tl.sum(tl.exp(logits - new_peak))
    column = tl.load(Columns + row)
    tl.store(Out + row, tl.load(Logits + column, (column >= 0) & (column < width), 0.0).to(tl.float32) * scale)
    tl.store(Out + num_rows + row, peak + tl.log(total))


@triton.jit(do_not_specialize=["num_rows"])
def _gradient(Logits, Columns, LogSum, DTerms, Out, scale, num_rows, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits = tl.load(Logits + row * width + columns, columns < width, float("-inf")).to(tl.float32) * scale
    gradient = tl.exp(logits - tl.load(LogSum + row)) * tl.load(DTerms + num_rows + row)
    gradient += tl.where(columns == tl.load(Columns + row), tl.load(DTerms + row), 0.0)
    tl.store(Out + row * width + columns, gradient * scale, columns < width)


def terms_fused(logits: Tensor, columns: Tensor, temperature: float) -> Tensor:
    out = logits.new_empty(2, len(logits), dtype=torch.float32)
    _terms[len(logits),](logits, columns, out, 1 / temperature, *logits.shape, _BLOCK)
    return out


def gradient_fused(
    logits: Tensor, columns: Tensor, temperature: float, log_sum: Tensor, d_terms: Tensor, out: Tensor
) -> None:
    grid = len(logits), triton.cdiv(logits.shape[1], _BLOCK)
    _gradient[grid](logits, columns, log_sum, d_terms, out, 1 / temperature, *logits.shape, _BLOCK)
