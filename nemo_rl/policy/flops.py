"""The FLOPs of a training pass, for model FLOPs utilisation (MFU)."""

import numpy as np

from nemo_rl.models.model import Model
from nemo_rl.planning.flops import Flops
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
    def __init__(self, model: Model) -> None:
        self._flops = Flops(model)

    def count(self, batch: MicroBatch) -> float:
        seen = batch.positions.astype(np.int64) + 1
        return self._flops.of_training(len(seen), len(batch.labels), lambda most: float(seen.clip(max=most).sum()))
