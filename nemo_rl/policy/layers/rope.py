"""Rotary position embedding (RoPE) at explicit positions, with linear, YaRN and Llama 3 scaling."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from nemo_rl.kernels.rotation import rotate
from nemo_rl.models.architecture import LinearScaling, Rope, Yarn


@dataclass(frozen=True)
class Rotation:
    cos: Tensor  # [tokens, 1, dim / 2], float32
    sin: Tensor
    interleaved: bool

    @classmethod
    def at(cls, positions: Tensor, rope: Rope) -> "Rotation":
        angles = positions.view(-1, 1, 1) * _frequencies(rope, positions.device)
        cos, sin = angles.cos(), angles.sin()
        if isinstance(rope.scaling, Yarn):
            cos, sin = cos * rope.scaling.magnitude, sin * rope.scaling.magnitude
        return cls(cos, sin, rope.interleaved)

    def __call__(self, x: Tensor, start: int = 0) -> Tensor:
        """Rotates [tokens, heads, dim], whose rotary columns begin at `start`."""
        return rotate(x, self.cos, self.sin, start, self.interleaved) if self.cos.shape[2] else x


@cache
def _frequencies(rope: Rope, device: torch.device) -> Tensor:
    """The frequencies are computed on the host, so that every device has the same values."""
    frequencies = 1 / rope.theta ** (torch.arange(0, rope.dim, 2).float() / rope.dim)
    if (scaling := rope.scaling) is None:
        return frequencies.to(device)
    if isinstance(scaling, LinearScaling):
        return (frequencies / scaling.factor).to(device)
    # Pairs that turn often within the original context keep their speed; slow ones are slowed by the factor.
    if isinstance(scaling, Yarn):
        return torch.lerp(frequencies, frequencies / scaling.factor, _yarn_ramp(rope, scaling)).to(device)
    rotations = frequencies * scaling.original_context / (2 * math.pi)
    kept = ((rotations - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return torch.lerp(frequencies / scaling.factor, frequencies, kept).to(device)


def _yarn_ramp(rope: Rope, yarn: Yarn) -> Tensor:
    """YaRN's interpolation weight, which rises from 0 at the fast pairs to 1 at the slow ones."""
    first, last = (
        rope.dim / 2 * math.log(yarn.original_context / (2 * math.pi * rotations), rope.theta)
        for rotations in (yarn.beta_fast, yarn.beta_slow)
    )
    first, last = (math.floor(first), math.ceil(last)) if yarn.truncate else (first, last)
    first, last = max(first, 0), min(last, rope.dim - 1)
    return ((torch.arange(rope.dim // 2) - first) / (last - first or 0.001)).clamp(0, 1)
