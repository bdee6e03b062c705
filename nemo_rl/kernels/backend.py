"""The one choice between a Triton kernel and its torch reference."""

import torch

from nemo_rl.config.schema.megatron import Kernel

references: set[Kernel] = set()  # kernels that run as plain torch even on a GPU; change only between passes


def is_fused(kernel: Kernel, device: torch.device) -> bool:
    return device.type == "cuda" and kernel not in references
