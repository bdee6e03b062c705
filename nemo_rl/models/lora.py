"""An adapter's tensors, as entries of the weight table."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from nemo_rl.models.table import COLUMNS, ROWS, Role, Weight


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    shared_outer: bool
    targets: frozenset[str]  # as `Weight.module` names them
    unties: bool = False  # the base's head is its embedding, and only the head is adapted
    merged: frozenset[str] = field(default=frozenset(), compare=False)  # as `Weight.unit` names them

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def adapts(self, weight: Weight) -> bool:
        return len(weight.shape) == 2 and weight.module in self.targets

    def merges(self, weight: Weight) -> bool:
        return weight.unit in self.merged

    def factors(self, weights: Iterable[Weight]) -> list[Weight]:
        pairs = (self.factors_of(weight) for weight in weights if self.adapts(weight))
        return list({factor.name: factor for pair in pairs for factor in pair}.values())

    def factors_of(self, weight: Weight) -> tuple[Weight, Weight]:
        """The weight becomes `weight + scale * B @ A`. Each factor is divided among ranks where the weight is."""
        outputs, inputs = weight.shape
        return (
            self._factor(weight, "lora_A", (self.rank, inputs), weight.split == COLUMNS),
            self._factor(weight, "lora_B", (outputs, self.rank), weight.split == ROWS),
        )

    def _factor(self, weight: Weight, kind: str, shape: tuple[int, int], is_split: bool) -> Weight:
        is_shared = self.shared_outer and not is_split  # an expert is never divided on its hidden side
        return replace(
            weight,
            name=f"{weight.module if is_shared else weight.name.removesuffix('.weight')}.{kind}.weight",
            shape=shape,
            parameter=f"{weight.parameter.removesuffix('.weight')}.adapter.{kind}",
            split=weight.split if is_split else None,
            role=Role.TRAINED,
            expert=None if is_shared else weight.expert,
        )


def is_factor(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


def kind_of(module: str) -> str:
    """A module's name without its layer, such as `self_attn.o_proj`."""
    return module.split(".", 3)[3] if module.startswith("model.layers.") else module
