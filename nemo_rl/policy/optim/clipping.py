"""Clipping by the global norm, for gradients that Megatron does not clip."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor


def global_norm(tensors: Iterable[Tensor], device: torch.device) -> float:
    """The L2 norm of all ranks' tensors together. Of a tensor's replicas, the caller passes only one."""
    squares = torch.zeros(1, dtype=torch.float64, device=device)
    for tensor in tensors:
        squares += torch.linalg.vector_norm(tensor, dtype=torch.float64).square()
    dist.all_reduce(squares)
    return float(squares.sqrt())


def clip(gradient: Tensor, norm: float, max_norm: float | None) -> None:
    if max_norm and norm > max_norm:
        gradient.mul_(max_norm / (norm + 1e-6))
