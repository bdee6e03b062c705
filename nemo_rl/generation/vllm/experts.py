"""Proving that no expert lies in another's place. One of hundreds moves a log-probability less than rounding does."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from nemo_rl.errors import RunError
from nemo_rl.refit.receiver import NamedTensors

_MATRIX = re.compile(r".*\.layers\.(\d+)\.mlp\.experts\.(\d+)\.(gate|up|down)_proj\.weight")
_COMPARED = 32  # of a matrix's first values, which is enough to tell it from any other

Place = tuple[int, int, str]  # the layer, the expert and the projection


class ExpertPlaces:
    """For one refit. A kernel's own layout may hide a matrix from it, so only one that is found elsewhere counts."""

    def __init__(self) -> None:
        self._handed: dict[Place, bytes] = {}

    def note(self, tensors: NamedTensors) -> None:
        matrices = [(found, tensor) for name, tensor in tensors if (found := _MATRIX.fullmatch(name))]
        starts = [tensor[0, :_COMPARED].view(torch.uint8) for _, tensor in matrices]
        values = torch.cat(starts).cpu().split(list(map(len, starts))) if starts else ()
        for (found, _), own in zip(matrices, values, strict=True):
            self._handed[int(found[1]), int(found[2]), found[3]] = own.numpy().tobytes()

    def check(self, model: nn.Module) -> None:
        """Before vLLM lays the weights out for its kernels."""
        origins = {values: place for place, values in self._handed.items()}
        for place, values in _held(model) if origins else ():
            if values != self._handed.get(place, values) and values in origins:
                raise RunError(
                    f"it holds {_name(origins[values])} in the place of {_name(place)}, so its rollouts would be wrong."
                )


def _held(model: nn.Module) -> Iterator[tuple[Place, bytes]]:
    modules: Iterator[tuple[str, Any]] = model.named_modules()
    for name, module in modules:
        if not (isinstance(module, RoutedExperts) and _is_plain(module.w13_weight) and _is_plain(module.w2_weight)):
            continue
        layer, (gate, up) = int(re.findall(r"layers\.(\d+)", name)[0]), module.w13_weight.detach().chunk(2, 1)
        slots = range(len(gate)) if module.expert_map is None else module.expert_map.tolist()  # -1: on another rank
        for kind, stack in {"gate": gate, "up": up, "down": module.w2_weight.detach()}.items():
            starts = stack[:, 0, :_COMPARED].contiguous().view(torch.uint8).cpu().numpy()
            yield from (((layer, n, kind), starts[slot].tobytes()) for n, slot in enumerate(slots) if slot >= 0)


def _is_plain(weight: Any) -> bool:
    return isinstance(weight, Tensor) and weight.dim() == 3 and not weight.is_meta


def _name(place: Place) -> str:
    return "layer {}'s experts.{}.{}_proj".format(*place)
