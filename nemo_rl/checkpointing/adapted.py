"""A base model's weights with a LoRA adapter merged in, and the fingerprint that ties an adapter to its base."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.checkpointing.base import BaseWeights
from nemo_rl.checkpointing.tensors import StoredTensors
from nemo_rl.errors import UserError
from nemo_rl.models.model import Model
from nemo_rl.models.table import ROWS, Weight

BASE_FINGERPRINT = "base.witness"  # the stored key of one row of the base, in an adapter's checkpoint


def fingerprinted_weight(model: Model) -> Weight:
    """The weight whose first row is the fingerprint. That row is on the first rank at every layout."""
    return next(weight for weight in model.outline[0] if weight.split == ROWS and weight.is_projection)


def check_base_fingerprint(stored: StoredTensors, first_row: Tensor) -> None:
    expected = stored.read(BASE_FINGERPRINT)
    if not torch.equal(first_row.to("cpu", expected.dtype), expected):
        raise UserError(
            f"{stored.folder} holds an adapter for other base weights than these.\n"
            "  Use the model and the peft.base_precision that it was trained on. "
            "A random base needs the same seed and kind of device."
        )


@dataclass(frozen=True)
class AdaptedWeights:
    base: BaseWeights
    read_factor: Callable[[Weight], Tensor]
    dtype: torch.dtype

    def frozen(self, weight: Weight) -> Tensor:
        return self.base.read(weight).to(torch.float32 if weight.float32 else self.dtype)

    def merged(self, weight: Weight) -> Tensor:
        """`W + scale * B @ A`, added in float32 and rounded once."""
        base, change = self.parts(weight)
        return base if change is None else (change + base).to(self.dtype)

    def parts(self, weight: Weight) -> tuple[Tensor, Tensor | None]:
        """The base's tensor, and what the adapter adds to it."""
        lora, base = self.base.model.lora, self.frozen(weight)
        if not (lora and lora.adapts(weight)):
            return base, None
        a, b = (self.read_factor(factor).to(base.device) for factor in lora.factors_of(weight))
        return base, b * lora.scale @ a
