"""An entry in the table of a model's tensors. Loading, refit and export all read that table."""

import math
import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
SCORE_HEAD = "score.weight"
CONVOLUTION = "conv1d.weight"
ROWS, COLUMNS = 0, 1
_EXPERT_NUMBER = re.compile(r"(?<=\.experts)\.\d+")


class Role(Enum):
    TRAINED = auto()
    FROZEN = auto()
    CARRIED = auto()  # a checkpoint may hold it, and nothing computes with it


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    parameter: str  # in the trainer, below the layer if it has one; weights that share one are stacked by rows
    split: int | None = None  # the axis that tensor parallelism divides
    role: Role = Role.TRAINED
    init: Literal["normal", "ones", "zeros"] = "normal"
    float32: bool = False  # whatever the model's precision
    quantisable: bool = True  # false for a projection that engines hold only unquantised
    layer: int | None = None
    expert: int | None = None
    dtype: str | None = None  # only for the values or the scales of a quantised matrix

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def module(self) -> str:
        """One name for a projection of all of a layer's experts."""
        return module_of(self.name)

    @property
    def unit(self) -> str:
        """The name of the group of weights that an engine fuses, and can load only whole."""
        return f"{self.layer}/{'experts' if self.expert is not None else self.parameter.rpartition('.')[0]}"

    def is_trained(self, frozen_router: bool) -> bool:
        return self.role is Role.TRAINED and not (frozen_router and self.parameter.startswith("mlp.gate."))

    @property
    def is_projection(self) -> bool:
        """A matrix that can be adapted or quantised, unlike the embedding, a gate's weights or a convolution's."""
        is_gate = self.parameter.startswith(("mlp.gate.", "mlp.shared_expert_gate."))
        is_other = self.name in (EMBEDDING, SCORE_HEAD) or self.name.endswith(CONVOLUTION)
        return len(self.shape) == 2 and ".weight" in self.name and not (is_gate or is_other)


def norm(module: str, size: int, parameter: str | None = None, centred: bool = False) -> Weight:
    return Weight(f"{module}.weight", (size,), f"{parameter or module}.weight", init="zeros" if centred else "ones")


def vector(name: str, size: int, split: int | None = None, parameter: str | None = None) -> Weight:
    return Weight(name, (size,), parameter or name, split, init="zeros")


def linear(module: str, rows: int, columns: int, split: int | None = None, fused: str | None = None) -> Weight:
    return Weight(f"{module}.weight", (rows, columns), f"{fused or module}.weight", split)


def unquantised(weight: Weight) -> Weight:
    return replace(weight, quantisable=False)


def module_of(name: str) -> str:
    return _EXPERT_NUMBER.sub("", name.rpartition(".")[0])
