"""The one choice between a Triton kernel and its torch reference."""

import torch

from nemo_rl.config.schema.megatron import Kernel

references: set[Kernel] = set()  # what this process runs as plain torch on a GPU too; change it between passes only


def is_fused(kernel: Kernel, device: torch.device) -> bool:
    return device.type == "cuda" and kernel not in references
