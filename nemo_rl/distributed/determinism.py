"""The settings under which a worker repeats its arithmetic bit for bit. Our own kernels always do."""

import os

import torch


def make_deterministic() -> None:
    """Before the process first uses cuBLAS or NCCL. An operation that cannot repeat then raises."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("NCCL_ALGO", "Ring")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]  # a pass over every buffer
