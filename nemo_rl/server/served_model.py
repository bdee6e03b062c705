"""The model that is served, and which adapters and tokens fit it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tinker import types

from nemo_rl.models.lora import Lora, kind_of
from nemo_rl.models.model import Model
from nemo_rl.models.targets import PEFT
from nemo_rl.records.trajectory import Tokens
from nemo_rl.server.errors import ApiError, unsupported

# The SDK's flags, each with the prefixes of the kinds of LoRA target that it selects.
TARGET_FLAGS = {
    "train_attn": ("self_attn", "linear_attn", *(f"mixer.{name}_proj" for name in ("q", "k", "v", "o", "in", "out"))),
    "train_mlp": ("mlp", *(f"mixer.{name}" for name in ("up_proj", "down_proj", "experts", "shared_experts", "fc"))),
    "train_unembed": ("lm_head",),
}


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: str
    model: Model
    context: int  # the most tokens in a sequence

    @property
    def lora(self) -> Lora:
        """The largest adapter that a client may ask for."""
        assert self.model.lora
        return self.model.lora

    def check_name(self, name: str | None) -> None:
        if name is not None and name != self.name:
            raise ApiError(f"This server's base model is not {name[:200]}.", f"Use base_model={self.name!r}.")

    def adapter(self, config: types.LoraConfig | None) -> Lora:
        if config is None:
            raise unsupported("training without LoRA", "Use create_lora_training_client.")
        if not 1 <= config.rank <= self.lora.rank:
            remedy = f"Use one from 1 to {self.lora.rank}, which is the server's {PEFT}.dim."
            raise ApiError(f"A rank of {config.rank} is not possible here.", remedy)
        chosen = {flag: targets_of(self.lora, flag) for flag in TARGET_FLAGS if getattr(config, flag)}
        if not chosen:
            raise ApiError("The adapter has no target.", f"Set one of {', '.join(TARGET_FLAGS)}.")
        if absent := next((flag for flag, targets in chosen.items() if not targets), None):
            cause = f"This server's {PEFT}.target_modules has no {TARGET_FLAGS[absent][0]}."
            raise ApiError(cause, f"Pass {absent}=False, or ask its operator to add that.")
        return replace(self.lora, rank=config.rank, targets=frozenset().union(*chosen.values()))

    def check_fits(self, lora: Lora) -> None:
        """A saved adapter may come from a server with another recipe."""
        needs = {
            f"dim of {lora.rank} or more": lora.rank <= self.lora.rank,
            "target_modules with all of its targets": lora.targets <= self.lora.targets,
            "expert_layout as it was then": lora.shared_outer == self.lora.shared_outer,
        }
        if unmet := next((need for need, is_met in needs.items() if not is_met), None):
            raise ApiError("That adapter was saved under another recipe.", f"It needs a server with {PEFT}.{unmet}.")

    def tokens(self, values: Sequence[int] | np.ndarray, what: str) -> Tokens:
        if not 1 <= len(values) <= self.context:
            remedy = f"Send from 1 to {self.context}, which is the server's policy.max_total_sequence_length."
            raise ApiError(f"{what} has {len(values)} tokens.", remedy)
        array, size = np.asarray(values), self.model.architecture.vocab_size
        if array.min() < 0 or array.max() >= size:
            raise ApiError(f"{what} has a token outside 0 to {size - 1}.", "Use this model's tokenizer.")
        return array.astype(np.int32)


def targets_of(lora: Lora, flag: str) -> frozenset[str]:
    return frozenset(target for target in lora.targets if kind_of(target).startswith(TARGET_FLAGS[flag]))
