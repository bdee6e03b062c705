"""Blockwise FP8 quantisation: a matrix in e4m3, with a float32 scale for each block."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.models.fp8 import BLOCK

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_LEAST_PEAK = 1e-4  # so that a block of zeros has a scale


def quantise(matrix: Tensor, powers_of_two: bool = False) -> tuple[Tensor, Tensor]:
    scales = block_scales(matrix, powers_of_two)
    return to_fp8(matrix, scales), scales


def block_scales(matrix: Tensor, powers_of_two: bool) -> Tensor:
    """Each block's largest value becomes e4m3's largest, or as near as a scale that is a power of two allows."""
    peaks = _blocks(matrix).abs().amax((1, 3)).float().clamp(min=_LEAST_PEAK)
    return least_power_of_two(peaks, _LARGEST) if powers_of_two else peaks / _LARGEST


def least_power_of_two(peaks: Tensor, largest: float) -> Tensor:
    """The least that brings `peaks` within `largest`. A GPU would round a quotient or a logarithm unlike a CPU."""
    (fractions, exponents), (fraction, exponent) = peaks.frexp(), math.frexp(largest)
    return ((exponents - exponent + (fractions > fraction) + 127).clamp(min=1) << 23).view(torch.float32)


def to_fp8(matrix: Tensor, scales: Tensor) -> Tensor:
    values = (_blocks(matrix) * scales.reciprocal()[:, None, :, None]).to(torch.float8_e4m3fn)
    return values.flatten(2).flatten(0, 1)[: matrix.shape[0], : matrix.shape[1]].contiguous()


def _blocks(matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape
    padded = F.pad(matrix, (0, -columns % BLOCK, 0, -rows % BLOCK)) if rows % BLOCK or columns % BLOCK else matrix
    return padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))  # [down, BLOCK, across, BLOCK]


def dequantise(values: Tensor, scales: Tensor) -> Tensor:
    """The embedded engine uses this, so it shares nothing with the trainer's kernels."""
    rows, columns = (torch.arange(size, device=values.device) // BLOCK for size in values.shape)
    return values.float() * scales.float()[rows][:, columns]
