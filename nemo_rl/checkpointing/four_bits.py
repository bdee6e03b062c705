"""Matrices in INT4, MXFP4 and NF4: as checkpoints store them, and from their values. Any device gives the same bits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.checkpointing.fp8 import least_power_of_two
from nemo_rl.kernels.quantised import LEVELS, QuantisedMatrix
from nemo_rl.models.locations import GROUP
from nemo_rl.models.quantised import NF4_BLOCK, Form

_LEAST_SCALE = 2.0**-100  # so that a group of zeros has one


def from_int4(words: Tensor, scales: Tensor) -> QuantisedMatrix:
    """`words` is int32 of shape [rows, columns / 8]."""
    return QuantisedMatrix("int4", words.contiguous().view(torch.uint8), scales)


def from_mxfp4(blocks: Tensor, exponents: Tensor) -> QuantisedMatrix:
    """`blocks` is uint8 of shape [rows, groups, 16]."""
    return QuantisedMatrix("mxfp4", blocks.flatten(1), (exponents.float() - 127).exp2().bfloat16())


def to_int4(matrix: Tensor) -> QuantisedMatrix:
    """As compressed-tensors does it: a group's range is 15 steps wide, and the step is rounded to bfloat16."""
    groups = matrix.float().unflatten(1, (-1, GROUP))
    # A GPU divides by a Python number through its reciprocal, and so rounds unlike a CPU.
    scales = (groups.abs().amax(2) / groups.new_tensor(7.5)).clamp(min=_LEAST_SCALE).bfloat16()
    return _packed("int4", (groups / scales[..., None]).round().clamp(-8, 7).flatten(1) + 8, scales)


def to_mxfp4(matrix: Tensor) -> QuantisedMatrix:
    """Only random weights are quantised so, to stand in for a published checkpoint."""
    groups, magnitudes = matrix.float().unflatten(1, (-1, GROUP)), LEVELS["mxfp4"][:8]
    scales = least_power_of_two(groups.abs().amax(2), magnitudes[-1])
    codes = _nearest(groups.abs() / scales[..., None], magnitudes) + 8 * (groups < 0)
    return _packed("mxfp4", codes.flatten(1), scales.bfloat16())


def to_nf4(matrix: Tensor) -> QuantisedMatrix:
    """As bitsandbytes does it, without double quantisation. A block runs on from one row into the next."""
    size, group = matrix.numel(), math.gcd(NF4_BLOCK, matrix.shape[1])
    blocks = F.pad(matrix.float().flatten(), (0, -size % NF4_BLOCK)).view(-1, NF4_BLOCK)
    peaks = blocks.abs().amax(1)
    codes = _nearest(blocks * peaks.clamp(min=_LEAST_SCALE).reciprocal()[:, None], LEVELS["nf4"])
    scales = peaks.repeat_interleave(NF4_BLOCK // group)[: size // group]
    return _packed("nf4", codes.flatten()[:size].view(matrix.shape), scales.view(len(matrix), -1))


def _nearest(values: Tensor, ascending: tuple[float, ...]) -> Tensor:
    levels = values.new_tensor(ascending)
    return torch.bucketize(values, (levels[:-1] + levels[1:]) / 2, out_int32=True)


def _packed(form: Form, codes: Tensor, scales: Tensor) -> QuantisedMatrix:
    codes = codes.to(torch.uint8)
    return QuantisedMatrix(form, codes[:, 0::2] | codes[:, 1::2] << 4, scales)
