"""The matrices of an adapter's frozen base that are held in FP8 or in 4 bits, and the tensors that store each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from nemo_rl.models.fp8 import BLOCK, SCALE, quantization_config, scale_shape, with_fused_names
from nemo_rl.models.locations import GROUP, INT4, INT4_WEIGHTS, MXFP4
from nemo_rl.models.table import Role, Weight

Form = Literal["fp8", "int4", "nf4", "mxfp4"]
NF4_BLOCK = 64  # values that share a scale, counted through the flattened matrix
ITEM_BYTES = {"float32": 4, "int32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "uint8": 1}
_GROUPS = {"fp8": BLOCK, "int4": GROUP, "nf4": NF4_BLOCK, "mxfp4": GROUP}


@dataclass(frozen=True)
class Quantisation:
    form: Form
    modules: frozenset[str]  # as `Weight.module` names them
    is_published: bool = False  # otherwise each matrix is quantised as it loads
    int4_scale_dtype: str = "bfloat16"

    def covers(self, weight: Weight) -> bool:
        return len(weight.shape) == 2 and weight.module in self.modules and weight.role is not Role.CARRIED

    @property
    def scale_dtype(self) -> str:
        """The type of the scales as the trainer holds them. bfloat16 has every one of MXFP4's powers of two."""
        return {"int4": self.int4_scale_dtype, "mxfp4": "bfloat16"}.get(self.form, "float32")

    def stored_tensors(self, weight: Weight) -> tuple[Weight, Weight]:
        """A matrix's values and its scales, as published checkpoints lay them out, but never stacked by expert."""
        rows, columns = weight.shape
        groups = rows, columns // self.group(weight)
        tensors = {
            "fp8": (("", weight.shape, "float8_e4m3fn"), (SCALE, scale_shape(weight.shape), "float32")),
            "int4": ((INT4, (rows, columns // 8), "int32"), ("_scale", groups, self.int4_scale_dtype)),
            "mxfp4": ((MXFP4, (rows, columns // 2), "uint8"), ("_scales", groups, "uint8")),
            "nf4": (("_nf4", (rows, columns // 2), "uint8"), ("_absmax", groups, "float32")),
        }[self.form]
        values, scales = (replace(weight, name=weight.name + e, shape=shape, dtype=t) for e, shape, t in tensors)
        return values, scales

    def hf_config(self, weights: Sequence[Weight]) -> dict[str, Any]:
        """The `quantization_config` of a checkpoint that stores `weights` in this way. NF4 has none."""
        if self.form == "fp8":
            return quantization_config(weights, self.modules)
        if self.form == "mxfp4":
            return {"quant_method": "mxfp4"}
        others = [w.name.removesuffix(".weight") for w in weights if len(w.shape) == 2 and not self.covers(w)]
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"base": {"targets": ["Linear"], "weights": INT4_WEIGHTS}},
            "ignore": sorted(with_fused_names(others)),
        }

    def group(self, weight: Weight, column_shards: int = 1) -> int:
        """How many values of a row share a scale in the trainer. A shard that cuts a group repeats its scale."""
        return math.gcd(_GROUPS[self.form], weight.shape[1] // column_shards)

    def held_bytes(self, weight: Weight, column_shards: int = 1) -> int:
        """The trainer's bytes for all shards of a matrix. It gives each row scales of its own."""
        scales = weight.size // self.group(weight, column_shards) * ITEM_BYTES[self.scale_dtype]
        return weight.size // (1 if self.form == "fp8" else 2) + scales


def matrix_of(stored_name: str) -> str:
    """The name of the matrix whose values or scales have this name."""
    return f"{stored_name.rpartition('.')[0]}.weight"
