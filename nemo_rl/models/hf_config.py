"""Reading a Hugging Face `config.json`, strictly."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.config.tree import merged
from nemo_rl.models.architecture import SWIGLU, Architecture
from nemo_rl.models.names import names_of

_OUTER_KEYS = ("tie_word_embeddings", "quantization_config")
_LIMITS = {"num_hidden_layers": 1024, "num_nextn_predict_layers": 16, "n_routed_experts": 4096}
_LIMITS |= {"num_experts": 4096, "num_local_experts": 4096}


class HfConfig:
    """A config with the recipe's overrides. A family writes into `values` what an engine might default differently.

    `known` collects the keys that were stored or read, so that an override of any other can be refused.
    """

    def __init__(self, stored: dict[str, Any], overrides: dict[str, Any]) -> None:
        self.stored, self.overrides = stored, overrides
        self.values: dict[str, Any] = merged(stored, overrides)
        self.known = set(stored)

    def get(self, name: str, default: Any = None) -> Any:
        self.known.add(name)
        return default if self.values.get(name) is None else self.values[name]

    def size(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(name, default)
        most = _LIMITS.get(name, 1 << 30)
        if type(value) is not int or not least <= value <= most:
            raise self.error(name, f"{name} is {value}, and should be a whole number from {least} to {most}.")
        return value

    def number(self, name: str, default: float) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or value <= 0:
            raise self.error(name, f"{name} is {value}, and should be a positive number.")
        return float(value)

    @property
    def all_layers(self) -> frozenset[int]:
        return frozenset(range(self.size("num_hidden_layers")))

    def require(self, **supported: Any) -> None:
        """Refuses other values of these keys, for features that the layers implement in one way only."""
        for name, value in supported.items():
            if self.get(name, value) != value:
                raise self.lacks(name, f"{name} is {self.values[name]}, and only {value} is implemented.")

    def per_layer(self, name: str, kinds: list[str], rule: Callable[[int], str]) -> list[str]:
        """A list with an entry for each layer, cut to their number. `rule` gives it where the config has none."""
        layers = self.size("num_hidden_layers")
        entries = self.get(name) or [rule(layer) for layer in range(layers)]
        if not isinstance(entries, list) or len(entries) < layers or any(entry not in kinds for entry in entries):
            raise self.error(name, f"{name} should list one of {', '.join(kinds)} for each of {layers} layers.")
        self.values[name] = entries[:layers]
        return entries[:layers]

    def layers_of(self, name: str, kinds: list[str], rule: Callable[[int], bool]) -> frozenset[int]:
        """The layers of the first of two kinds."""
        entries = self.per_layer(name, kinds, lambda layer: kinds[not rule(layer)])
        return frozenset(layer for layer, entry in enumerate(entries) if entry == kinds[0])

    def fixed[Value](self, name: str, value: Value) -> Value:
        """Writes the value into the config, so that no engine applies another default."""
        self.values[name] = value
        return value

    def defaults(self, **values: Any) -> None:
        """Writes transformers' defaults for the keys that a config may leave out."""
        self.values = values | self.values

    def text_model(self) -> "HfConfig":
        """The text model's part of a multimodal config. An override may name its keys with or without `text_config`."""
        text, nested = self.stored["text_config"], self.overrides.get("text_config", {})
        if not (isinstance(text, dict) and isinstance(nested, dict)):
            raise self.error("text_config", "text_config should be a mapping.")
        outer = {name: self.stored[name] for name in _OUTER_KEYS if self.stored.get(name) is not None}
        text = {"eos_token_id": self.stored["eos_token_id"]} | text if "eos_token_id" in self.stored else text
        return HfConfig(text | outer, {k: v for k, v in self.overrides.items() if k != "text_config"} | nested)

    def lacks(self, name: str, cause: str) -> RecipeError:
        if name in self.overrides:
            return refuse(f"policy.hf_config_overrides.{name}", f"Refused: {cause}", "Remove the override.")
        return refuse("policy.model_name", f"Refused: {cause}", "Use another model.")

    def error(self, name: str, cause: str) -> RecipeError:
        if name in self.overrides:
            return refuse(f"policy.hf_config_overrides.{name}", cause, "Correct the override.")
        return refuse("policy.model_name", f"In its config.json, {cause}", "Correct the file, or use another model.")


def read_decoder(config: HfConfig, default_norm_eps: float, **parts: Any) -> Architecture:
    """Reads the keys that all families share. `parts` are the other fields of `Architecture`."""
    config.require(attention_dropout=0, mlp_bias=False)
    activation, experts = parts.get("activation", SWIGLU), parts.get("experts")
    if activation.kind == "swiglu":  # the families with another one name it under keys of their own
        config.require(hidden_act="silu")
    parts["experts"] = experts and replace(experts, activation=activation)
    has_mlp = parts.get("mlp_layers", config.all_layers) - (experts.layers if experts else set())
    return Architecture(
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        mlp_size=config.size("intermediate_size") if has_mlp else 0,
        num_layers=config.size("num_hidden_layers"),
        norm_eps=config.number("rms_norm_eps", default_norm_eps),
        init_std=config.number("initializer_range", 0.02),
        tied_head=bool(config.get("tie_word_embeddings", False)),
        context=config.size("max_position_embeddings"),
        names=names_of(config.get("model_type")),
        **parts,
    )
