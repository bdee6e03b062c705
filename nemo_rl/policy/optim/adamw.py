"""AdamW for full training, LoRA and the server: torch's fused kernel, on state that the caller keeps."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from nemo_rl.planning.memory import STREAMED_AT_ONCE


@torch.no_grad()
def adamw_step(entries: Iterable[Sequence[Tensor]], group: Mapping[str, Any], earlier_updates: int) -> None:
    """Each entry is weights, their gradient, and the two moments. `group` has lr, betas, eps and weight_decay.

    Moments that are offloaded to the host are copied to the device and back, a chunk at a time.
    """
    resident = []
    for entry in entries:
        if entry[2].device == entry[0].device:
            resident.append(entry)
            continue
        for weights, gradient, *moments in zip(*(t.view(-1).split(STREAMED_AT_ONCE) for t in entry), strict=True):
            on_device = [moment.to(weights.device) for moment in moments]
            adamw_step([(weights, gradient, *on_device)], group, earlier_updates)
            torch._foreach_copy_(moments, on_device)
    if resident:
        parameters, gradients, first, second = map(list, zip(*resident, strict=True))
        steps = list(torch.full((len(resident),), float(earlier_updates), device=parameters[0].device))
        settings = {name: group[name] for name in ("lr", "eps", "weight_decay")}
        settings["beta1"], settings["beta2"] = group["betas"]
        adamw(parameters, gradients, first, second, [], steps, fused=True, amsgrad=False, maximize=False, **settings)
