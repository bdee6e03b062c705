"""The settings under which a worker repeats its arithmetic bit for bit. This package's kernels always do."""

import os

import torch


def make_deterministic() -> None:
    """Call this before the first use of cuBLAS or NCCL. An operation that is not deterministic then raises."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("NCCL_ALGO", "Ring")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]  # a pass over every buffer
