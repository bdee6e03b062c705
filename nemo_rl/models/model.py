"""From a recipe's `model_name` to the model's architecture and table."""

import difflib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nemo_rl.config.problems import Problem, RecipeError, refuse
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models import glm, llama, qwen
from nemo_rl.models.architecture import Architecture
from nemo_rl.models.hf_config import HfConfig
from nemo_rl.models.hub import fetch
from nemo_rl.models.table import Role, Weight, weight_table

FAMILIES: dict[str, tuple[str, Callable[[HfConfig, str], Architecture]]] = {
    "llama": ("LlamaForCausalLM", llama.llama),
    "qwen2": ("Qwen2ForCausalLM", qwen.qwen2),
    "qwen3": ("Qwen3ForCausalLM", qwen.qwen3),
    "glm4_moe_lite": ("Glm4MoeLiteForCausalLM", glm.glm47_flash),
    "glm_moe_dsa": ("GlmMoeDsaForCausalLM", glm.glm5),
}


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    hf_config: dict[str, Any]  # as the engines see it
    end_tokens: tuple[int, ...]
    cut_short: bool  # the recipe keeps only a checkpoint's first layers

    @cached_property
    def table(self) -> list[Weight]:
        return weight_table(self.architecture)

    @cached_property
    def weights(self) -> list[Weight]:
        """The tensors that give the next token's distribution, which are those that an engine needs."""
        return self.weights_with_mtp(0)

    def weights_with_mtp(self, mtp_layers: int) -> list[Weight]:
        layers = self.architecture.num_layers + mtp_layers
        return [weight for weight in self.table if weight.role is not Role.CARRIED and (weight.layer or 0) < layers]


def read_model(policy: PolicyConfig) -> Model:
    folder = fetch(policy.model_name, "policy.model_name", ["config.json", "generation_config.json"])
    generation = folder / "generation_config.json"
    return describe(
        HfConfig(_read_json(folder / "config.json"), policy.hf_config_overrides or {}),
        policy.generation.backend,
        _read_json(generation) if generation.exists() else {},
    )


def describe(config: HfConfig, engine: str, generation_config: dict[str, Any]) -> Model:
    if (kind := config.get("model_type")) not in FAMILIES:
        raise config.error("model_type", f"model_type is {kind}. The known families are {', '.join(FAMILIES)}.")
    if config.get("quantization_config"):
        raise config.error("quantization_config", "the weights are quantised, and loading those is not implemented.")
    class_name, family = FAMILIES[kind]
    architecture = family(config, engine)
    ends = [config.get("eos_token_id", []), generation_config.get("eos_token_id") or []]
    end_tokens = [token for entry in ends for token in (entry if isinstance(entry, list) else [entry])]
    if any(type(token) is not int for token in end_tokens):
        raise config.error("eos_token_id", "eos_token_id should be a token's number, or a list of them.")
    _refuse_unknown_overrides(config)
    return Model(
        architecture,
        {name: value for name, value in config.values.items() if name != "auto_map"} | {"architectures": [class_name]},
        tuple(dict.fromkeys(end_tokens)),
        cut_short=architecture.num_layers < config.stored.get("num_hidden_layers", 0),
    )


def _refuse_unknown_overrides(config: HfConfig) -> None:
    problems = []
    for name in sorted(config.overrides.keys() - config.known):
        near = difflib.get_close_matches(name, config.known, n=1)
        remedy = f"Did you mean {near[0]}?" if near else "Remove it."
        problems.append(Problem(f"policy.hf_config_overrides.{name}", "This is an unknown key for this model.", remedy))
    if problems:
        raise RecipeError(problems)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise refuse("policy.model_name", f"{path} cannot be read: {error}.", "Name a Hugging Face model.") from None
