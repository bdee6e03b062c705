"""LoRA on a transformers model, whose MoE experts are stacked and run as one module."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.generation.factors import by_module
from nemo_rl.models.lora import Lora
from nemo_rl.models.model import Model


class TransformersLora:
    def __init__(self, model: Any, lora: Lora, described: Model) -> None:
        self._lora, self._shape = lora, described.architecture
        weights = (weight for weight in described.served_outline if lora.adapts(weight) and not lora.merges(weight))
        adapted = {self._shape.names.loaded(weight.module) for weight in weights}
        self._factors: dict[str, tuple[Tensor, Tensor]] = {}
        for name, module in model.named_modules():
            if name in adapted:
                module.register_forward_hook(lambda _, inputs, out, name=name: self._adapted(name, inputs[0], out))
            elif any(f"{name}.{side}_proj" in adapted for side in ("up", "down")) and name.endswith(".experts"):
                module.forward = partial(self._experts, name, module)

    def replace(self, tensors: dict[str, Tensor]) -> None:
        padding = -self._lora.rank % 8  # a grouped GEMM needs rows of a multiple of 16 bytes
        self._factors = {
            self._shape.names.loaded(name): (F.pad(a, (0, 0, 0, padding)), F.pad(b * self._lora.scale, (0, padding)))
            for name, (a, b) in by_module(tensors).items()
        }

    def tensors(self) -> list[Tensor]:
        return [factor for pair in self._factors.values() for factor in pair]

    def _experts(self, name: str, module: Any, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        experts, order = choices.flatten().sort(stable=True)
        numbers = torch.arange(len(module.down_proj), device=x.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        permuted = x[order // choices.shape[1]]  # [tokens * top_k, hidden], sorted by expert
        kinds = ["gate", "up"] if module.has_gate else ["up"]
        outputs = _product(permuted, module.get_parameter("_".join([*kinds, "proj"])), ends).chunk(len(kinds), 1)
        parts = [self._adapted(f"{name}.{k}_proj", permuted, out, ends) for k, out in zip(kinds, outputs, strict=True)]
        inner = module._apply_gate(torch.cat(parts, 1)) if module.has_gate else module.act_fn(*parts)
        out = self._adapted(f"{name}.down_proj", inner, _product(inner, module.down_proj, ends), ends)
        return (out[order.argsort()].view(*choices.shape, -1) * weights[..., None]).sum(1).to(x.dtype)

    def _adapted(self, name: str, x: Tensor, output: Tensor, ends: Tensor | None = None) -> Tensor:
        if name not in self._factors:  # not a target, or a merged one
            return output
        a, b = self._factors[name]
        return output + _product(_product(x, a, ends), b, ends)


def _product(x: Tensor, matrices: Tensor, ends: Tensor | None) -> Tensor:
    if ends is None or len(matrices) == 1:
        return F.linear(x, matrices.flatten(0, -2))
    return torch._grouped_mm(x, matrices.transpose(1, 2), ends)
