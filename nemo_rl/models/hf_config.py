"""Reading a Hugging Face `config.json`, strictly."""

from collections.abc import Callable
from typing import Any

from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.config.tree import merged
from nemo_rl.models.architecture import Architecture, Llama3Scaling, Rope

_LIMITS = {"num_hidden_layers": 1024, "num_nextn_predict_layers": 16, "n_routed_experts": 4096}
_ROPE_KEYS = {
    "default": ("rope_theta",),
    "llama3": ("rope_theta", "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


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
        most = _LIMITS.get(name, 1 << 30)
        if type(value) is not int or not least <= value <= most:
            raise self.error(name, f"{name} is {value}, and should be a whole number from {least} to {most}.")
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
                raise self.lacks(name, f"{name} is {self.values[name]}, and only {value} is implemented.")

    def per_layer(self, name: str, kinds: list[str], rule: Callable[[int], str]) -> list[str]:
        """A list with an entry for each layer, cut to their number. `rule` gives it where the config has none."""
        layers = self.size("num_hidden_layers")
        entries = self.get(name) or [rule(layer) for layer in range(layers)]
        if not isinstance(entries, list) or len(entries) < layers or any(entry not in kinds for entry in entries):
            raise self.error(name, f"{name} should list one of {', '.join(kinds)} for each of {layers} layers.")
        self.values[name] = entries[:layers]
        return entries[:layers]

    def lacks(self, name: str, cause: str) -> RecipeError:
        if name in self.overrides:
            return refuse(f"policy.hf_config_overrides.{name}", f"Refused: {cause}", "Remove the override.")
        return refuse("policy.model_name", f"Refused: {cause}", "Use another model.")

    def error(self, name: str, cause: str) -> RecipeError:
        if name in self.overrides:
            return refuse(f"policy.hf_config_overrides.{name}", cause, "Correct the override.")
        return refuse("policy.model_name", f"In its config.json, {cause}", "Correct the file, or use another model.")


def read_rope(config: HfConfig, dim: int, interleaved: bool = False) -> Rope:
    """Leaves one spelling in the config: with both the old and the new, engines differ on which wins."""
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope: dict[str, Any] = {"rope_theta": config.number("rope_theta", 10_000.0)}
    for part in (config.get("rope_parameters", {}), config.get("rope_scaling", {})):
        if not isinstance(part, dict):
            raise config.error(name, f"{name} should be a mapping.")
        rope |= part
    rope["rope_theta"] = config.overrides.get("rope_theta", rope["rope_theta"])
    kind = rope.pop("rope_type", None) or rope.get("type", "default")
    numbers = {
        key: value for key, value in rope.items() if key != "type" and (key, value) != ("partial_rotary_factor", 1)
    }
    needs = _ROPE_KEYS.get(str(kind), ())
    if numbers.keys() != set(needs) or not all(type(value) in (int, float) and value > 0 for value in numbers.values()):
        kinds = "; ".join(f"{kind} with {', '.join(keys)}" for kind, keys in _ROPE_KEYS.items())
        raise config.lacks(name, f"RoPE is {kind} with {numbers}. These are implemented: {kinds}.")
    if dim % 2:
        raise config.error(
            "qk_rope_head_dim" if interleaved else "head_dim", f"RoPE turns pairs, and has {dim} values."
        )
    config.require(partial_rotary_factor=1)
    config.values = {k: v for k, v in config.values.items() if k not in ("rope_theta", "rope_scaling")}
    config.values["rope_parameters"] = {"rope_type": kind, **numbers}
    theta, *scaling = (numbers[key] for key in needs)
    return Rope(float(theta), dim, interleaved, Llama3Scaling(*scaling) if scaling else None)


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
