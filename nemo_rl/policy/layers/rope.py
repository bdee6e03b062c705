"""Rotary position embedding, from explicit positions."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from nemo_rl.kernels.rotation import rotate
from nemo_rl.models.architecture import Rope


@dataclass(frozen=True)
class Rotation:
    cos: Tensor  # [rows, 1, dim / 2], float32
    sin: Tensor
    interleaved: bool

    @classmethod
    def at(cls, positions: Tensor, rope: Rope) -> "Rotation":
        angles = positions.view(-1, 1, 1) * _frequencies_on(positions.device, rope)
        return cls(angles.cos(), angles.sin(), rope.interleaved)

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
    turns = frequencies * scaling.original_context / (2 * math.pi)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return torch.lerp(frequencies / scaling.factor, frequencies, kept)
