"""Rotary position embedding, from explicit positions."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.models.architecture import Rope


@dataclass(frozen=True)
class Rotation:
    cos: Tensor  # [rows, 1, dim / 2], float32
    sin: Tensor
    interleaved: bool

    @classmethod
    def at(cls, positions: Tensor, rope: Rope) -> "Rotation":
        angles = positions[:, None, None].float() * _frequencies(rope).to(positions.device)
        return cls(angles.cos(), angles.sin(), rope.interleaved)

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, heads, dim]. The result has the pairs in two halves: queries and keys only need to agree."""
        a, b = (x[..., 0::2], x[..., 1::2]) if self.interleaved else x.chunk(2, -1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1).to(x.dtype)


def _frequencies(rope: Rope) -> Tensor:
    frequencies = 1 / rope.theta ** (torch.arange(0, rope.dim, 2).float() / rope.dim)
    if (scaling := rope.scaling) is None:
        return frequencies
    # Pairs that turn often within the original context keep their speed; slow ones are slowed by the factor.
    turns = frequencies * scaling.original_context / (2 * math.pi)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return torch.lerp(frequencies / scaling.factor, frequencies, kept)
