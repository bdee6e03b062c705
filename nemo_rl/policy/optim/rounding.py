"""Stochastic rounding to bfloat16. The noise is stateless, so a resumed run rounds as an uninterrupted one does."""

from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor

from nemo_rl.policy.shards import ShardLayout

NOISE_RANGE = 1 << 16  # bfloat16 lacks the low 16 bits of a float32
# SplitMix64's multipliers, as signed integers, each with the shift that follows it.
_MIXING = ((0x9E3779B97F4A7C15 - 2**64, 30), (0xBF58476D1CE4E5B9 - 2**64, 27), (0x94D049BB133111EB - 2**64, 31))


def round_stochastically(values: Tensor, noise: Tensor) -> Tensor:
    """A float32 becomes one of its two neighbours, and on average itself, if the int32 `noise` is uniform."""
    cut = (values.view(torch.int32) + noise).bitwise_and_(-NOISE_RANGE).view(torch.float32)
    return torch.where(values.isnan(), values, cut).bfloat16()  # the carry would turn some NaNs into 0


def seed_of(*labels: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(labels).encode()) >> 2


def noise_for(shards: Sequence[ShardLayout], span: range, update: int, device: torch.device) -> Tensor:
    """Returns [2, elements] of noise, for the two moments of a span of the parameter that the shards fill.

    The noise is a hash of the update's number, the weight's name and the index in the whole weight. So replicas round
    alike, and the layout does not matter.
    """
    counters = []
    for shard in shards:
        if overlap := shard.overlap(span):
            elements = torch.arange(overlap.start, overlap.stop, device=device)
            counters.append(shard.indices_in_whole(elements) + seed_of(shard.weight.name, update))
    bits = torch.cat(counters)
    for multiplier, shift in _MIXING:
        bits *= multiplier
        bits ^= (bits >> shift).bitwise_and_((1 << 64 - shift) - 1)  # torch's shift repeats the sign
    return bits.view(torch.int32).view(-1, 2).T & NOISE_RANGE - 1
