"""A vLLM platform plugin for machines without a GPU. It does nothing until build_kernels.py has run."""

import gc
import os
from importlib.metadata import entry_points, version
from pathlib import Path


def kernel_library() -> Path:
    return Path.home() / ".cache" / "nemo_rl" / f"vllm-{version('vllm')}-torch-{version('torch')}-avx2.so"


def interprets_triton() -> bool:
    """Routed experts and drafts need the GPUs' model runner, which runs here only so, and slowly."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def register() -> str | None:
    has_rival = len(entry_points(group="vllm.platform_plugins")) > 1  # vLLM allows one
    if has_rival or Path("/dev/nvidiactl").exists() or not kernel_library().exists():
        return None
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # when this is empty, vLLM expects Triton to work
    if not interprets_triton():
        del os.environ["CUDA_VISIBLE_DEVICES"]
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # one busy-waiting process fewer
    gc.set_threshold(200_000)  # each of vLLM's processes would search its imports for garbage, for seconds
    return "vllm_on_cpu.platform.Avx2Platform"
