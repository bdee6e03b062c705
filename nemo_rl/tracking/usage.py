"""GPU and host memory monitoring: sampling a node's usage, and turning the readings into a step's metrics."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import psutil

from nemo_rl.tracking.metrics import Metrics

_GIB = 2**30
MAX_READINGS = 100_000  # the most that wait to be taken, for each node


@dataclass(frozen=True)
class GpuUsage:
    memory: int
    utilization: float  # percent


@dataclass(frozen=True)
class Reading:
    run_memory: int  # private and resident, over the run's processes
    node_share: float  # the share of the node's memory that any process holds
    gpus: Sequence[GpuUsage]


class UsageSampler:
    """Takes readings in a background thread, so that a slow call to the GPU driver blocks nothing."""

    def __init__(self, interval: float, on_gpus: bool, in_worker: bool) -> None:
        # Ray's node manager is the parent of a node's workers, and on a local cluster the driver is above them all.
        self._root = psutil.Process(psutil.Process().ppid()) if in_worker else psutil.Process()
        self._readings: deque[Reading] = deque(maxlen=MAX_READINGS)
        self._problem = ""
        self._reading_since: float | None = time.monotonic()
        self._handles: list[Any] = []
        self._has_read, self._stopped = threading.Event(), threading.Event()
        threading.Thread(target=self._sample, args=(interval, on_gpus), name="usage", daemon=True).start()

    def take(self, patience: float) -> tuple[list[Reading], str]:
        """The readings since the last call, and what has gone wrong, if anything has."""
        self._has_read.wait(patience)
        if (since := self._reading_since) is not None and time.monotonic() - since >= patience:
            return [], f"a reading has taken over {patience:g} s"
        return [self._readings.popleft() for _ in range(len(self._readings))], self._problem

    def stop(self) -> None:
        self._stopped.set()

    def _sample(self, interval: float, on_gpus: bool) -> None:
        visible = self._root.environ().get("CUDA_VISIBLE_DEVICES") if on_gpus else ""
        while not self._stopped.is_set():
            self._reading_since = time.monotonic()
            gpus = self._gpus(visible) if on_gpus else []
            self._readings.append(Reading(self._run_memory(), psutil.virtual_memory().percent / 100, gpus))
            self._reading_since = None
            self._has_read.set()
            self._stopped.wait(interval)

    def _run_memory(self) -> int:
        total = 0
        for process in (self._root, *self._root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                memory = process.memory_info()
                total += memory.rss - memory.shared  # or each rank would count the same libraries and weight files
        return total

    def _gpus(self, visible: str | None) -> list[GpuUsage]:
        import pynvml

        try:
            self._handles = self._handles or _open_gpus(visible)
            return [
                GpuUsage(pynvml.nvmlDeviceGetMemoryInfo(handle).used, pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
                for handle in self._handles
            ]
        except pynvml.NVMLError as error:
            self._problem = f"NVML cannot read its GPUs ({error})"
            return []


def _open_gpus(visible: str | None) -> list[Any]:
    """NVML does not heed CUDA_VISIBLE_DEVICES, whose entries are indices or UUIDs."""
    import pynvml

    pynvml.nvmlInit()
    names = map(str, range(pynvml.nvmlDeviceGetCount())) if visible is None else filter(None, visible.split(","))
    return [
        pynvml.nvmlDeviceGetHandleByIndex(int(name)) if name.isdigit() else pynvml.nvmlDeviceGetHandleByUUID(name)
        for name in names
    ]


def usage_metrics(nodes: Mapping[int, Sequence[Reading]]) -> Metrics:
    """Memory is the peak, on the fullest node or GPU; utilisation is the mean."""
    readings = [reading for node_readings in nodes.values() for reading in node_readings]
    if not readings:
        return {}
    metrics = {
        "performance/host_memory_gb": max(reading.run_memory for reading in readings) / _GIB,
        "performance/node_memory_share": max(reading.node_share for reading in readings),
    }
    memories, utilizations = [], []
    for node, node_readings in nodes.items():
        for index, gpu in enumerate(zip(*(reading.gpus for reading in node_readings if reading.gpus), strict=True)):
            memories.append(max(each.memory for each in gpu) / _GIB)
            utilizations.append(fmean(each.utilization for each in gpu))
            name = f"ray/node.{node}.gpu.{index}"
            metrics |= {f"{name}.mem_gb": memories[-1], f"{name}.util": utilizations[-1]}
    if memories:
        metrics |= {"performance/gpu_memory_gb": max(memories), "performance/gpu_utilization": fmean(utilizations)}
    return metrics
