"""Checking that vLLM loads each MoE expert where it belongs. A swap moves log-probabilities less than rounding does."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from nemo_rl.errors import RunError
from nemo_rl.refit.receiver import NamedTensors

_MATRIX = re.compile(r".*\.layers\.(\d+)\.mlp\.experts\.(\d+)\.(gate|up|down)_proj\.weight")
_COMPARED = 32  # a matrix's first values, which are enough to tell it from any other
_LABEL = "layer {}'s experts.{}.{}_proj"


class ExpertPlacementCheck:
    """Checks one refit. A kernel's layout may hide a matrix, so only one that is found elsewhere is an error."""

    def __init__(self) -> None:
        self._loaded: dict[str, bytes] = {}  # each matrix's first values, by its label

    def record(self, tensors: NamedTensors) -> None:
        matrices = [(found, tensor) for name, tensor in tensors if (found := _MATRIX.fullmatch(name))]
        starts = [tensor[0, :_COMPARED].view(torch.uint8) for _, tensor in matrices]
        on_host = torch.cat(starts).cpu().split(list(map(len, starts))) if starts else ()
        for (found, _), values in zip(matrices, on_host, strict=True):
            self._loaded[_LABEL.format(*found.groups())] = values.numpy().tobytes()

    def check(self, model: nn.Module) -> None:
        """Call this before vLLM lays the weights out for its kernels."""
        origins = {values: label for label, values in self._loaded.items()}
        for label, values in _first_values(model) if origins else ():
            if values != self._loaded.get(label, values) and values in origins:
                raise RunError(f"it holds {origins[values]} in the place of {label}, so its rollouts would be wrong.")


def _first_values(model: nn.Module) -> Iterator[tuple[str, bytes]]:
    modules: Iterator[tuple[str, Any]] = model.named_modules()
    for name, module in modules:
        if not (isinstance(module, RoutedExperts) and _is_plain(module.w13_weight) and _is_plain(module.w2_weight)):
            continue
        layer = re.findall(r"layers\.(\d+)", name)[0]
        gate, up = module.w13_weight.detach().chunk(2, 1)
        local = range(len(gate)) if module.expert_map is None else module.expert_map.tolist()  # -1: on another rank
        for kind, stack in {"gate": gate, "up": up, "down": module.w2_weight.detach()}.items():
            starts = stack[:, 0, :_COMPARED].contiguous().view(torch.uint8).cpu().numpy()
            yield from ((_LABEL.format(layer, n, kind), starts[i].tobytes()) for n, i in enumerate(local) if i >= 0)


def _is_plain(weight: Any) -> bool:
    return isinstance(weight, Tensor) and weight.dim() == 3 and not weight.is_meta
