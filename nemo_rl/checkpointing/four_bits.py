"""Dequantising INT4 and MXFP4 matrices. The lowest bits come first, and each group of 32 in a row has a scale."""

import torch
from torch import Tensor

from nemo_rl.models.locations import GROUP

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # the fourth bit is the sign


def from_int4(words: Tensor, scales: Tensor) -> Tensor:
    """`words` is int32 of shape [rows, columns / 8]. A value is stored with an offset of 8."""
    return _scaled(_nibbles(words).float() - 8, scales.float())


def from_mxfp4(blocks: Tensor, exponents: Tensor) -> Tensor:
    """`blocks` is uint8 of shape [rows, groups, 16]. A scale is a power of two."""
    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)])
    return _scaled(values[_nibbles(blocks).int()], (exponents.float() - 127).exp2())


def _nibbles(packed: Tensor) -> Tensor:
    octets = packed.flatten(1).contiguous().view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], 2).flatten(1)


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    return (values.unflatten(1, (-1, GROUP)) * scales[..., None]).flatten(1)
