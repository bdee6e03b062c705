"""This rank's shards of the LoRA adapter, and the random probes that test whether an engine applies it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from nemo_rl.checkpointing.base import random_tensor
from nemo_rl.kernels.quantised import QuantisedMatrix
from nemo_rl.models.lora import Lora, kind_of
from nemo_rl.models.table import Weight
from nemo_rl.policy.layers.linear import LoraFactors
from nemo_rl.policy.layers.quantised_weight import QuantisedWeight, values_of
from nemo_rl.policy.layers.transformer import Transformer
from nemo_rl.policy.shards import QuantisedShard, Shard, bind, holder_of

_Fused = nn.Parameter | QuantisedWeight


class Adapters:
    def __init__(self, model: Transformer, base: Sequence[Shard | QuantisedShard], lora: Lora) -> None:
        targets = [shard for shard in base if lora.adapts(shard.weight)]
        self._lora = lora
        self._adapters = _attach(model, targets, lora)
        self.shards = bind(model, lora.factors(shard.weight for shard in targets))
        self._saved: list[Tensor] | None = None  # the real factors, during probes

    @torch.no_grad()
    def merged(self, shard: Shard | QuantisedShard) -> Tensor | QuantisedMatrix:
        """The shard as it is held. One that an engine is sent merged has the values that the forward pass uses."""
        adapter, fused = self._adapters.get(shard.parameter), shard.parameter
        if adapter and adapter.merged:
            values = fused.dequantised() if isinstance(fused, QuantisedWeight) else fused.data
            return shard.within(adapter.added_to(values)).clone()
        return values_of(shard.data, fused.dtype) if self._lora.merges(shard.weight) else shard.data

    @property
    def is_probing(self) -> bool:
        return self._saved is not None

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        for adapter in self._adapters.values():
            adapter.enabled = False
        yield
        for adapter in self._adapters.values():
            adapter.enabled = True

    def set_probe(self, kind: str | None, strength: float) -> None:
        """Puts random factors, with a gain of about `strength`, on one kind of target. None restores the real ones."""
        self._saved = self._saved or [shard.data.to("cpu", copy=True) for shard in self.shards]
        for shard, saved in zip(self.shards, self._saved, strict=True):
            factor = shard.weight
            module, _, side = factor.module.rpartition(".")
            if kind is None:
                shard.data.copy_(saved)
            elif kind_of(module) != kind:
                shard.data.zero_()
            else:
                gain = strength / self._lora.scale if side == "lora_B" else 1
                values = random_tensor(
                    factor.name, factor.shape, 0, gain / math.sqrt(factor.shape[1]), shard.data.device
                )
                shard.data.copy_(values[shard.region])
        if kind is None:
            self._saved = None


def _attach(model: Transformer, targets: Sequence[Shard | QuantisedShard], lora: Lora) -> dict[_Fused, LoraFactors]:
    """Attaches one pair of factors to each fused matrix that holds a target."""
    spans: dict[_Fused, dict[range, Weight]] = {}
    for shard in targets:
        outputs, inputs = shard.parameter.shape[-2:]
        first = shard.start // inputs % outputs
        spans.setdefault(shard.parameter, {})[range(first, first + shard.shape[0])] = shard.weight

    adapters, device = {}, model.builder.device
    for module in list(model.modules()):
        if (matrix := holder_of(module)) is not None and matrix in spans:
            *experts, outputs, inputs = matrix.shape
            rows, weight = list(spans[matrix]), next(iter(spans[matrix].values()))
            shapes = (lora.rank * len(rows), inputs), (sum(map(len, rows)), lora.rank)
            a, b = (
                torch.empty(*experts * (factor.expert is not None), *shape, dtype=torch.float32, device=device)
                for factor, shape in zip(lora.factors_of(weight), shapes, strict=True)
            )
            adapters[matrix] = module.adapter = LoraFactors(a, b, rows, outputs, lora.scale, lora.merges(weight))
    return adapters
