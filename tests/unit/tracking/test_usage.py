import asyncio
import subprocess
import sys
import threading
from types import SimpleNamespace

import pynvml
import pytest

from nemo_rl.distributed.monitor import NodeMonitor
from nemo_rl.tracking.usage import GpuUsage, Reading, UsageSampler, usage_metrics
from tests.support.recipes import tiny

GIB = 2**30


def one_reading(on_gpus=False):
    sampler = UsageSampler(3600, on_gpus, in_worker=False)
    (reading,), problem = sampler.take(patience=300)
    sampler.stop()
    return reading, problem


def test_memory_is_the_peak_and_utilisation_the_mean():
    first = [
        Reading(GIB, 0.5, [GpuUsage(4 * GIB, 100), GpuUsage(GIB, 0)]),
        Reading(3 * GIB, 0.1, [GpuUsage(GIB, 50), GpuUsage(GIB, 0)]),
    ]
    metrics = usage_metrics({0: first, 1: [Reading(2 * GIB, 0.25, [GpuUsage(7 * GIB, 15)]), Reading(GIB, 0.1, [])]})
    assert [metrics[f"performance/{name}"] for name in ("host_memory_gb", "node_memory_share")] == [3, 0.5]
    assert [metrics[f"performance/gpu_{name}"] for name in ("memory_gb", "utilization")] == [7, 30]
    assert (metrics["ray/node.0.gpu.0.mem_gb"], metrics["ray/node.0.gpu.0.util"]) == (4, 75)


def test_a_childs_memory_counts():
    script = "import sys; held = b'x' * (256 << 20); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        with_child = one_reading()[0].run_memory
    assert (with_child - one_reading()[0].run_memory) >> 20 == pytest.approx(256, abs=40)


def test_only_the_visible_gpus_are_read_and_a_failure_of_nvml_is_reported(monkeypatch):
    def gone():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)

    monkeypatch.setattr("psutil.Process.environ", lambda _: {"CUDA_VISIBLE_DEVICES": "3,GPU-5"})
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda name: int(name[-1]))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda gpu: SimpleNamespace(used=gpu))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda gpu: SimpleNamespace(gpu=10 * gpu))
    assert one_reading(on_gpus=True)[0].gpus == [GpuUsage(3, 30), GpuUsage(5, 50)]
    monkeypatch.setattr(pynvml, "nvmlInit", gone)
    reading, problem = one_reading(on_gpus=True)
    assert reading.run_memory and not reading.gpus and "GPU is lost" in problem


def test_a_reading_that_hangs_is_reported(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(UsageSampler, "_run_memory", lambda _: released.wait())
    sampler = UsageSampler(3600, on_gpus=False, in_worker=False)
    assert sampler.take(patience=0) == ([], "a reading has taken over 0 s")
    sampler.stop()
    released.set()


@pytest.mark.parametrize(("collection", "flush", "deliveries"), [(0.001, 0.001, 3), (3600, 0.001, 1), (0.001, 3600, 1)])
def test_both_intervals_are_honoured(monkeypatch, collection, flush, deliveries):
    keys = f"logger.gpu_monitoring.collection_interval={collection}", f"logger.gpu_monitoring.flush_interval={flush}"
    config, counter = tiny(*keys), iter(range(1, 10**9))
    monkeypatch.setattr(UsageSampler, "_run_memory", lambda _: next(counter) * GIB)

    async def watch():
        monitor, seen, rounds = NodeMonitor(config.logger, config.cluster), set(), 0
        monitor.start()
        while len(seen) < deliveries or (deliveries == 1 and (rounds := rounds + 1) < 20):
            await asyncio.sleep(0.005)
            seen |= {value for name, value in monitor.take().items() if name == "performance/host_memory_gb"}
        return seen

    assert len(asyncio.run(asyncio.wait_for(watch(), 300))) == deliveries
    for thread in (thread for thread in threading.enumerate() if thread.name == "usage"):
        thread.join(300)
        assert not thread.is_alive()


def test_monitoring_can_be_turned_off():
    config = tiny("logger.monitor_gpus=false")
    monitor, before = NodeMonitor(config.logger, config.cluster), set(threading.enumerate())
    monitor.start()
    assert monitor.take() == {} and set(threading.enumerate()) <= before
