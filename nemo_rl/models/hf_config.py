"""Reading a Hugging Face `config.json`, strictly."""

from collections.abc import Callable
from typing import Any

from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.config.tree import merged
from nemo_rl.models.architecture import Architecture, Llama3Scaling, Rope


class HfConfig:
    """A family reads it, and writes into `values` what an engine might otherwise default differently.

    It remembers which keys were read, so that an override of any other can be refused.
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
        if type(value) is not int or value < least:
            raise self.error(name, f"{name} is {value}, and should be a whole number of at least {least}.")
        return value

    def number(self, name: str, default: float) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or value <= 0:
            raise self.error(name, f"{name} is {value}, and should be a positive number.")
        return float(value)

    def require(self, **supported: Any) -> None:
        """Features that the layers implement in one way only."""
        for name, value in supported.items():
            if self.get(name, value) != value:
                raise self.error(name, f"{name} is {self.values[name]}, and only {value} is implemented.")

    def per_layer(self, name: str, kinds: list[str], rule: Callable[[int], str]) -> list[str]:
        """A list with an entry for each layer, cut to their number. `rule` gives it where the config has none."""
        layers = self.size("num_hidden_layers")
        entries = self.get(name) or [rule(layer) for layer in range(layers)]
        if not isinstance(entries, list) or len(entries) < layers or any(entry not in kinds for entry in entries):
            raise self.error(name, f"{name} should list one of {', '.join(kinds)} for each of {layers} layers.")
        self.values[name] = entries[:layers]
        return entries[:layers]

    def error(self, name: str, cause: str) -> RecipeError:
        if name in self.overrides:
            return refuse(f"policy.hf_config_overrides.{name}", cause, "Correct the override.")
        return refuse("policy.model_name", f"In its config.json, {cause}", "Correct the file, or use another model.")


def read_rope(config: HfConfig, dim: int, interleaved: bool = False) -> Rope:
    """Leaves one spelling in the config: with both the old and the new, engines differ on which wins."""
    rope = {"rope_theta": config.get("rope_theta", 10_000.0)} | config.get("rope_parameters", {})
    rope |= config.get("rope_scaling", {})
    rope["rope_theta"] = config.overrides.get("rope_theta", rope["rope_theta"])
    kind = rope["rope_type"] = rope.get("rope_type") or rope.pop("type", "default")
    if kind not in ("default", "llama3") or rope.get("partial_rotary_factor", 1) != 1:
        name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        raise config.error(name, f"RoPE is {rope}, and only the default and llama3 kinds are implemented.")
    config.require(partial_rotary_factor=1)
    config.values = {k: v for k, v in config.values.items() if k not in ("rope_theta", "rope_scaling")}
    config.values["rope_parameters"] = rope
    names = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    scaling = Llama3Scaling(*(rope[name] for name in names)) if kind == "llama3" else None
    return Rope(float(rope["rope_theta"]), dim, interleaved, scaling)


def read_decoder(config: HfConfig, default_norm_eps: float, **parts: Any) -> Architecture:
    """The keys that all families share."""
    config.require(hidden_act="silu", attention_dropout=0, mlp_bias=False)
    return Architecture(
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        mlp_size=config.size("intermediate_size"),
        num_layers=config.size("num_hidden_layers"),
        norm_eps=config.number("rms_norm_eps", default_norm_eps),
        init_std=config.number("initializer_range", 0.02),
        tied_head=bool(config.get("tie_word_embeddings", False)),
        context=config.size("max_position_embeddings"),
        **parts,
    )
