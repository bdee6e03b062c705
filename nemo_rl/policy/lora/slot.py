"""The recipe's adapter as a slot, in which any adapter of no higher rank and no other targets can compute.

What an adapter lacks is filled with zeros, which add nothing to any product. Its B is multiplied by its own scale over
the slot's, so neither the layers nor the engines know one adapter from another.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from nemo_rl.models.lora import Lora
from nemo_rl.models.table import Weight
from nemo_rl.policy.shards import Shard


@dataclass(frozen=True)
class Factor:
    """This rank's part of one factor, at the adapter's own rank."""

    weight: Weight
    shard: Shard  # of the slot
    shape: tuple[int, ...]
    start: int  # in the adapter's flat values
    gain: float

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def region(self) -> tuple[slice, ...]:
        return tuple(slice(first, first + size) for first, size in zip(self.shard.offsets, self.shape, strict=True))

    def within(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.start + self.size].view(self.shape)

    def in_slot(self, like_parameter: Tensor) -> Tensor:
        return self.shard.within(like_parameter)[: self.shape[0], : self.shape[1]]


class Slot:
    def __init__(self, shards: list[Shard], lora: Lora) -> None:
        self._shards, self._lora = shards, lora
        self._parameters = list(dict.fromkeys(shard.parameter for shard in shards))
        self.factors = lru_cache(64)(lambda own: list(self._factors(own)))

    def size(self, lora: Lora) -> int:
        return sum(factor.size for factor in self.factors(lora))

    def empty(self) -> None:
        for parameter in self._parameters:
            parameter.data.zero_()

    def fill(self, lora: Lora, weights: Tensor) -> None:
        self.empty()
        for factor in self.factors(lora):
            factor.in_slot(factor.shard.parameter.data).copy_(factor.within(weights) * factor.gain)

    def gradient(self, lora: Lora, like: Tensor) -> Tensor:
        """With respect to the adapter's own values."""
        flat = torch.empty_like(like)
        for factor in self.factors(lora):
            assert factor.shard.parameter.grad is not None
            torch.mul(factor.in_slot(factor.shard.parameter.grad), factor.gain, out=factor.within(flat))
        return flat

    def _factors(self, lora: Lora) -> Iterator[Factor]:
        start = 0
        for shard in self._shards:
            module, _, side = shard.weight.module.rpartition(".")
            if module in lora.targets:
                is_a = side == "lora_A"
                whole, own = (
                    (lora.rank, s[1]) if is_a else (s[0], lora.rank) for s in (shard.weight.shape, shard.shape)
                )
                gain = 1 if is_a else lora.scale / self._lora.scale
                yield (factor := Factor(replace(shard.weight, shape=whole), shard, own, start, gain))
                start += factor.size
