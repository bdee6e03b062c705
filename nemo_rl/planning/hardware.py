"""The GPUs that a recipe can be checked against."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from nemo_rl.config import Config
from nemo_rl.config.problems import Problem
from nemo_rl.errors import UserError

GIB = 1 << 30
USABLE = 0.9  # of a GPU, wherever a choice rests on an estimate: real routing is uneven


@dataclass(frozen=True)
class Gpu:
    """Rates are per second. `host_memory` is one GPU's share of a typical node's."""

    name: str
    memory: float
    flops: float  # dense bfloat16
    bandwidth: float  # bytes of its own memory
    link: float  # bytes each way, within a node
    network: float  # bytes each way, between nodes
    host_memory: float = 256 * GIB
    host_link: float = 41e9
    taken: float = 0  # the bytes that the driver and other programs hold
    is_hopper: bool = True

    @property
    def free(self) -> float:
        return self.memory - self.taken


GPUS = {
    "A100": Gpu("A100", 79 * GIB, 312e12, 2.0e12, 300e9, 25e9, host_link=25e9, is_hopper=False),
    "H100": Gpu("H100", 79 * GIB, 989e12, 3.35e12, 450e9, 50e9),
    "H200": Gpu("H200", 139 * GIB, 989e12, 4.8e12, 450e9, 50e9),
    "GB200": Gpu(
        "GB200", 184 * GIB, 2500e12, 8e12, 900e9, 50e9, host_memory=240 * GIB, host_link=200e9, is_hopper=False
    ),
    "B200": Gpu("B200", 178 * GIB, 2250e12, 8e12, 900e9, 50e9, is_hopper=False),
}


def gpu_named(text: str) -> Gpu:
    """One of `GPUS`, or a size, which is taken to be as fast as an H100."""
    if text.upper() in GPUS:
        return GPUS[text.upper()]
    size = gibibytes(text, f"--gpu {text}: not a GPU that is known.\n  Give a size, as in 48GB, or {', '.join(GPUS)}.")
    return replace(GPUS["H100"], name=f"GPU of {size / GIB:g} GiB", memory=size)


def gpu_problems(config: Config, gpu: Gpu) -> Iterator[Problem]:
    """For a GPU that the user has named. This machine's may not be the one that trains."""
    megatron, prefix = config.policy.megatron_cfg, "policy.megatron_cfg"
    has_kernels = config.policy.precision == "bfloat16" and "fp8" not in megatron.reference_kernels
    if megatron.fp8_cfg.enabled and has_kernels and config.cluster.gpus_per_node and not gpu.is_hopper:
        cause = f"The FP8 kernels need a Hopper GPU (H100, H200), which the {gpu.name} is not."
        yield Problem(f"{prefix}.fp8_cfg.enabled", cause, f"Turn it off, or add fp8 to {prefix}.reference_kernels.")


def gpu_here(which: str = "0") -> Gpu | None:
    """This machine's GPU, if it has one. `which` is an entry of CUDA_VISIBLE_DEVICES."""
    import pynvml

    try:
        pynvml.nvmlInit()
        by_index, by_uuid = pynvml.nvmlDeviceGetHandleByIndex, pynvml.nvmlDeviceGetHandleByUUID
        card = by_index(int(which)) if which.isdigit() else by_uuid(which)
        name, memory = pynvml.nvmlDeviceGetName(card), pynvml.nvmlDeviceGetMemoryInfo(card)
    except pynvml.NVMLError:
        return None
    kind = next((gpu for gpu in GPUS.values() if gpu.name in name), GPUS["H100"])
    return replace(kind, name=name, memory=memory.total, taken=memory.total - memory.free)


def gibibytes(text: str, complaint: str) -> float:
    """A card that is sold as 80 GB has 80 GiB, so the two spellings mean the same."""
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(?:([GT])(?:I?B)?)?", text.strip().upper())
    if not found or not float(found[1]):
        raise UserError(complaint)
    return float(found[1]) * GIB * (1024 if found[2] == "T" else 1)
