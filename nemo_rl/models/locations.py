"""Where a weight of the table lies in a published checkpoint, or in transformers' model, and how it is encoded."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import Any

from nemo_rl.models.architecture import Architecture
from nemo_rl.models.fp8 import LAYOUT
from nemo_rl.models.table import CONVOLUTION, Weight

QUANTISATIONS = "FP8 in blocks of 128 x 128, MXFP4, and symmetric INT4 in groups of 32"
GROUP = 32  # values that share a scale, in either format of four bits
INT4, MXFP4 = "_packed", "_blocks"  # the endings of their tensors' names
INT4_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}


@dataclass(frozen=True)
class Location:
    """The weight is `tensor[index]`, or the transpose of that."""

    name: str
    shape: tuple[int, ...]
    index: tuple[int | slice, ...] = ()
    transposed: bool = False
    encoding: str = ""

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the tensors that store the weight."""
        if self.encoding == INT4:
            rows, columns = self.shape
            shapes = {INT4: (rows, columns // 8), "_scale": (rows, columns // GROUP), "_shape": (2,)}
        elif self.encoding == MXFP4:
            groups = (self.shape[0], self.shape[2], self.shape[1] // GROUP)
            shapes = {MXFP4: (*groups, GROUP // 2), "_scales": groups}
        else:
            shapes = {"": self.shape}
        return {self.name + ending: shape for ending, shape in shapes.items()}


def in_transformers(weight: Weight, model: Architecture) -> Location:
    """transformers stacks a layer's experts, with each one's gate above its up projection."""
    name, rows = model.names.loaded(weight.name), weight.shape[0]
    if part := re.search(rf"([qkv])_{CONVOLUTION}$", name):  # it joins the three
        first = "qkv".index(part[1]) * rows
        index = slice(first, first + rows), 0
        return Location(name[: part.start()] + CONVOLUTION, (3 * rows, 1, weight.shape[1]), index)
    if weight.expert is None or model.experts is None:
        return _alone(weight, name)
    (experts, _, kind), count = weight.module.rpartition("."), model.experts.count
    if model.experts.clamped:
        is_matrix = len(weight.shape) == 2
        name = weight.module if is_matrix else f"{weight.module}_bias"
        return Location(name, (count, *reversed(weight.shape)), (weight.expert,), transposed=is_matrix)
    if kind == "down_proj" or model.experts.activation.inputs == 1:
        return Location(weight.module, (count, *weight.shape), (weight.expert,))
    half = slice(0, rows) if kind == "gate_proj" else slice(rows, 2 * rows)
    return Location(f"{experts}.gate_up_proj", (count, 2 * rows, weight.shape[1]), (weight.expert, half))


def exported(weight: Weight, model: Architecture) -> Location:
    """An export has a tensor for each expert, wherever transformers and vLLM can read that."""
    if weight.expert is not None and model.experts and model.experts.clamped:
        return in_transformers(weight, model)
    return _alone(weight, model.names.published(weight.name))


def _alone(weight: Weight, name: str) -> Location:
    if name.endswith(CONVOLUTION):
        return Location(name, (weight.shape[0], 1, weight.shape[1]), (slice(None), 0))
    return Location(name, weight.shape)


def stored(weight: Weight, model: Architecture, names: Container[str]) -> Location | None:
    """Where the weight is in a checkpoint that holds `names`."""
    for layout in (exported, in_transformers):
        location = layout(weight, model)
        packed = [MXFP4] if location.transposed else [INT4] if len(location.shape) == 2 else []
        for name in spellings(location.name):
            for encoding in (ending for ending in ("", *packed) if name + ending in names):
                return replace(location, name=name, encoding=encoding)
    return None


def spellings(name: str) -> Iterator[str]:
    """A multimodal checkpoint nests the text model's names."""
    yield name
    yield name.replace("model.", "model.language_model.", 1)
    yield f"language_model.{name}"


def is_readable(quantization: Any) -> bool:
    def has(settings: Any, wanted: dict[str, Any]) -> bool:
        return isinstance(settings, dict) and all(settings.get(name) == value for name, value in wanted.items())

    if has(quantization, {"quant_method": "compressed-tensors", "format": "pack-quantized"}):
        groups = quantization.get("config_groups")
        schemes = [group.get("weights") for group in groups.values() if has(group, {})] if has(groups, {}) else []
        return bool(schemes) and all(has(scheme, INT4_WEIGHTS) for scheme in schemes)
    fp8 = {name: LAYOUT[name] for name in ("quant_method", "weight_block_size")}
    return has(quantization, fp8) or has(quantization, {"quant_method": "mxfp4"})
