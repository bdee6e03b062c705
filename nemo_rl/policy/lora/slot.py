"""The recipe's adapter as a LoRA slot, which can hold any adapter of no higher rank and no other targets.

A smaller adapter is padded with zeros, which add nothing to any product. Its B is multiplied by its scale over the
slot's, so neither the layers nor the engines can tell one adapter from another.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from nemo_rl.models.lora import Lora
from nemo_rl.policy.shards import Shard, ShardLayout


@dataclass(frozen=True, eq=False)
class Factor(ShardLayout):
    """This rank's shard of an adapter's A or B, at that adapter's LoRA rank and within its flat values."""

    slot: Shard
    gain: float

    def in_slot(self, like_parameter: Tensor) -> Tensor:
        return self.slot.within(like_parameter)[: self.shape[0], : self.shape[1]]


class Slot:
    def __init__(self, shards: list[Shard], lora: Lora) -> None:
        self._shards, self._lora = shards, lora
        self._parameters = list(dict.fromkeys(shard.parameter for shard in shards))
        self.factors = lru_cache(64)(lambda adapter: list(self._factors(adapter)))

    def empty(self) -> None:
        for parameter in self._parameters:
            parameter.data.zero_()

    def fill(self, lora: Lora, weights: Tensor) -> None:
        self.empty()
        for factor in self.factors(lora):
            factor.in_slot(factor.slot.parameter.data).copy_(factor.within(weights) * factor.gain)

    def gradient(self, lora: Lora, like: Tensor) -> Tensor:
        """The slot's gradient, as a gradient with respect to the adapter's flat values."""
        flat = torch.empty_like(like)
        for factor in self.factors(lora):
            assert factor.slot.parameter.grad is not None
            torch.mul(factor.in_slot(factor.slot.parameter.grad), factor.gain, out=factor.within(flat))
        return flat

    def _factors(self, lora: Lora) -> Iterator[Factor]:
        start = 0
        for shard in self._shards:
            module, _, side = shard.weight.module.rpartition(".")
            if module in lora.targets:
                is_a = side == "lora_A"
                shapes = shard.weight.shape, shard.shape
                whole, local = ((lora.rank, s[1]) if is_a else (s[0], lora.rank) for s in shapes)
                gain = 1 if is_a else lora.scale / self._lora.scale
                yield (factor := Factor(replace(shard.weight, shape=whole), start, local, shard.part, shard, gain))
                start += factor.size
