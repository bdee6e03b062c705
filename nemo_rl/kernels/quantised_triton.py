"""Dequantising a matrix in one pass."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.quantised import LEVELS, QuantisedMatrix
from nemo_rl.models.quantised import Form

_BLOCK = tl.constexpr(4096)


@triton.jit
def _dequantise(Values, Scales, Levels, Out, count, GROUP: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * _BLOCK
    at = start + tl.arange(0, _BLOCK)
    if Levels is None:
        levels = tl.load(Values + at, at < count, 0).to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        octets = start // 2 + tl.arange(0, _BLOCK // 2)
        packed = tl.load(Values + octets, octets < count // 2, 0).to(tl.int32)
        levels = tl.join(tl.load(Levels + (packed & 15)), tl.load(Levels + (packed >> 4)))
    groups = start // GROUP + tl.arange(0, _BLOCK // GROUP)
    scales = tl.load(Scales + groups, groups < count // GROUP, 0.0).to(tl.float32)
    tl.store(Out + at, (levels.reshape(_BLOCK // GROUP, GROUP) * scales[:, None]).reshape(_BLOCK), at < count)


@cache
def _levels(form: Form, device: torch.device) -> Tensor | None:
    return torch.tensor(LEVELS[form], dtype=torch.float32, device=device) if form in LEVELS else None


def dequantise_fused(matrix: QuantisedMatrix, dtype: torch.dtype) -> Tensor:
    values, scales = matrix.values.contiguous(), matrix.scales.contiguous()
    out = values.new_empty(*values.shape[:-1], matrix.columns, dtype=dtype)
    grid = triton.cdiv(out.numel(), _BLOCK.value)
    _dequantise[grid,](values, scales, _levels(matrix.form, out.device), out, out.numel(), matrix.group)
    return out
