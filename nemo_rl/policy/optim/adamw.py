"""AdamW for full training, LoRA and the server: torch's fused kernel, on state that the caller keeps."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw


@torch.no_grad()
def adamw_step(entries: Iterable[Sequence[Tensor]], group: Mapping[str, Any], earlier_updates: int) -> None:
    """Each entry is weights, their gradient, and the two moments. `group` has lr, betas, eps and weight_decay."""
    if entries := list(entries):
        parameters, gradients, first, second = map(list, zip(*entries, strict=True))
        steps = list(torch.full((len(entries),), float(earlier_updates), device=parameters[0].device))
        settings = {name: group[name] for name in ("lr", "eps", "weight_decay")}
        settings["beta1"], settings["beta2"] = group["betas"]
        adamw(parameters, gradients, first, second, [], steps, fused=True, amsgrad=False, maximize=False, **settings)
