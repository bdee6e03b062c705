"""Rotary position embedding, from explicit positions."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from nemo_rl.kernels.rotation import rotate
from nemo_rl.models.architecture import Rope, Yarn


@dataclass(frozen=True)
class Rotation:
    cos: Tensor  # [rows, 1, dim / 2], float32
    sin: Tensor
    interleaved: bool

    @classmethod
    def at(cls, positions: Tensor, rope: Rope) -> "Rotation":
        angles = positions.view(-1, 1, 1) * _frequencies_on(positions.device, rope)
        cos, sin = angles.cos(), angles.sin()
        if isinstance(rope.scaling, Yarn):
            cos, sin = cos * rope.scaling.magnitude, sin * rope.scaling.magnitude
        return cls(cos, sin, rope.interleaved)

    def __call__(self, x: Tensor, start: int = 0) -> Tensor:
        """[rows, heads, dim], of which the rotary columns begin at `start`."""
        return rotate(x, self.cos, self.sin, start, self.interleaved)


@cache
def _frequencies_on(device: torch.device, rope: Rope) -> Tensor:
    """Computed on the host, so that every device has the same."""
    return _frequencies(rope).to(device)


def _frequencies(rope: Rope) -> Tensor:
    frequencies = 1 / rope.theta ** (torch.arange(0, rope.dim, 2).float() / rope.dim)
    if (scaling := rope.scaling) is None:
        return frequencies
    # Pairs that turn often within the original context keep their speed; slow ones are slowed by the factor.
    if isinstance(scaling, Yarn):
        return torch.lerp(frequencies, frequencies / scaling.factor, _yarn_ramp(rope, scaling))
    turns = frequencies * scaling.original_context / (2 * math.pi)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return torch.lerp(frequencies / scaling.factor, frequencies, kept)


def _yarn_ramp(rope: Rope, yarn: Yarn) -> Tensor:
    """From 0 to 1, evenly over the pairs between the fast ones and the slow ones."""
    first, last = (
        rope.dim / 2 * math.log(yarn.original_context / (2 * math.pi * turns), rope.theta)
        for turns in (yarn.fast_turns, yarn.slow_turns)
    )
    first, last = (math.floor(first), math.ceil(last)) if yarn.whole_pairs else (first, last)
    first, last = max(first, 0), min(last, rope.dim - 1)
    return ((torch.arange(rope.dim // 2) - first) / (last - first or 0.001)).clamp(0, 1)
