"""Grouping the LoRA factors that reach an engine by the module that they adapt."""

import re

import torch
from torch import Tensor

from nemo_rl.models.table import module_of


def by_module(tensors: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    """Each module's (A, B). Experts' factors are stacked in order on a first axis, of length 1 for a shared factor."""
    stacks: dict[str, list[Tensor]] = {}
    for name in sorted(tensors, key=lambda name: list(map(int, re.findall(r"\.(\d+)\.", name)))):
        stacks.setdefault(module_of(name), []).append(tensors[name])
    joined = {key: torch.stack(stack) if ".experts." in key else stack[0] for key, stack in stacks.items()}
    modules = (key.removesuffix(".lora_A") for key in joined if key.endswith(".lora_A"))
    return {module: (joined[f"{module}.lora_A"], joined[f"{module}.lora_B"]) for module in modules}
