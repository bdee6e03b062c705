"""The FLOPs of a training pass, for model FLOPs utilisation (MFU)."""

from collections import Counter

import numpy as np

from nemo_rl.models.architecture import GroupedAttention
from nemo_rl.models.model import Model
from nemo_rl.models.table import EMBEDDING, HEAD
from nemo_rl.planning.hardware import GPUS
from nemo_rl.records.micro_batch import MicroBatch

# Dense bfloat16 rates, by a part of the device's name.
_PEAK_FLOPS = {"H100 PCIe": 756e12} | {name: gpu.flops for name, gpu in GPUS.items()}


def peak_flops(device_name: str) -> float | None:
    return next((rate for name, rate in _PEAK_FLOPS.items() if name in device_name), None)


def utilisation(flops: float, seconds: float, ranks: int, peak: float) -> dict[str, float]:
    """`flops` and `peak` are of all ranks together. A `peak` of 0 is not known, so there is only the rate."""
    rate = flops / seconds
    return {"train_tflops_per_gpu": rate / ranks / 1e12} | ({"train_fp_utilization": rate / peak} if peak else {})


class FlopCounter:
    """Counts forward and backward over the computed tokens, without recomputation, the indexer or recurrences."""

    def __init__(self, model: Model) -> None:
        architecture, attention = model.architecture, model.architecture.attention
        used = architecture.experts.per_token if architecture.experts else 0
        layers = [w for w in model.weights if w.name not in (EMBEDDING, HEAD) and ".indexer." not in w.name]
        passes = 4 if model.lora else 6  # a frozen matrix needs no weight gradient
        self._per_token = passes * sum(
            weight.size for weight in layers if weight.expert is None or weight.expert < used
        )
        self._per_label = passes * architecture.vocab_size * architecture.hidden_size * (not architecture.score_head)
        if isinstance(attention, GroupedAttention):
            width = 2 * attention.head_dim
        else:
            width = attention.nope_dim + attention.rope_dim + attention.value_dim
        self._per_key = 6 * attention.heads * width
        most = architecture.indexer.top_k if architecture.indexer else architecture.context
        attending = (layer for layer in range(architecture.num_layers) if not architecture.delta_net_in(layer))
        self._layers_by_keys = Counter(architecture.window_in(layer) or most for layer in attending)

    def count(self, batch: MicroBatch) -> float:
        seen = batch.positions.astype(np.int64) + 1
        keys = sum(layers * float(np.minimum(seen, most).sum()) for most, layers in self._layers_by_keys.items())
        return self._per_token * len(batch.tokens) + self._per_label * len(batch.labels) + self._per_key * keys
