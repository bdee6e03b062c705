"""The one choice between a Triton kernel and its torch reference."""

from typing import Literal

import torch

Kernel = Literal["attention", "mask", "indexer", "permutation", "swiglu", "rotation", "logprobs"]

references: set[Kernel] = set()  # what this process runs as plain torch on a GPU too; change it between passes only


def is_fused(kernel: Kernel, device: torch.device) -> bool:
    return device.type == "cuda" and kernel not in references
