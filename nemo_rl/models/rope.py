"""A config's rotary embedding."""

import math
from itertools import product
from typing import Any

from nemo_rl.models.architecture import LinearScaling, Llama3Scaling, Rope, Yarn
from nemo_rl.models.hf_config import HfConfig

_THETA, _ORIGINAL, _PARTIAL = "rope_theta", "original_max_position_embeddings", "partial_rotary_factor"
_SPELLINGS = ("rope_parameters", "rope_scaling")
_NEEDED = {
    "default": (_THETA,),
    "linear": (_THETA, "factor"),
    "llama3": (_THETA, "factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": (_THETA, "factor", _ORIGINAL),
}
_SCALINGS: dict[str, type[LinearScaling | Llama3Scaling]] = {"linear": LinearScaling, "llama3": Llama3Scaling}
_BETAS = {"beta_fast": 32, "beta_slow": 1}
_OPTIONAL = {"yarn": (*_BETAS, "mscale", "mscale_all_dim", "truncate")}
# Multimodal RoPE assigns the pairs to time, height and width. In text all three are the position.
_UNUSED = ("type", "rope_type", _PARTIAL, "mrope_section", "mrope_interleaved")


def read_rope(config: HfConfig, dim: int, interleaved: bool = False, fraction: float | None = None) -> Rope:
    """Also leaves one spelling in the config, since engines differ on which wins when it has the old and the new.

    `fraction` is the default partial_rotary_factor, in a family that can rotate only a part of each head.
    """
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    config.known.update(_SPELLINGS)
    rope: dict[str, Any] = {_THETA: config.number(_THETA, 1e4), _PARTIAL: config.number(_PARTIAL, fraction or 1)}
    for source, spelling in product((config.stored, config.overrides), filter(config.get, _SPELLINGS)):
        if not isinstance(part := source.get(spelling) or {}, dict):
            raise config.error(name, f"{name} should be a mapping.")
        is_another = _kind_of(part, _kind_of(rope)) != _kind_of(rope)
        rope = {key: value for key, value in rope.items() if key in (_THETA, _PARTIAL) or not is_another} | part
    rope |= {key: config.overrides[key] for key in (_THETA, _PARTIAL) if config.overrides.get(key)}
    kind = _kind_of(rope)
    numbers = {key: value for key, value in rope.items() if key not in _UNUSED and value is not None}
    if not _are_sound(kind, numbers):
        kinds = "; ".join(f"{kind} with {', '.join(keys)}" for kind, keys in _NEEDED.items())
        raise config.lacks(name, f"RoPE is {kind} with {numbers}. These are implemented: {kinds}.")
    numbers |= {key: numbers.get(key) or beta for key, beta in _BETAS.items() if kind == "yarn"}
    if rope[_PARTIAL] != 1 and not (fraction and type(rope[_PARTIAL]) is float and 0 < rope[_PARTIAL] < 1):
        raise config.lacks(_PARTIAL, f"{_PARTIAL} is {rope[_PARTIAL]}, which is not implemented for this family.")
    if (dim := int(dim * rope[_PARTIAL])) % 2 or not dim:
        key = "qk_rope_head_dim" if interleaved else "head_dim"
        raise config.error(key, f"RoPE rotates pairs, and has {dim} values.")

    config.values = {k: v for k, v in config.values.items() if k not in (_THETA, "rope_scaling", _PARTIAL)}
    partial = {_PARTIAL: rope[_PARTIAL]} if fraction else {}
    config.values |= partial | {"rope_parameters": {"rope_type": kind, **numbers, **partial}}
    theta, *rest = (numbers[key] for key in _NEEDED[kind])
    scaling = _yarn(config, numbers) if kind == "yarn" else _SCALINGS[kind](*rest) if rest else None
    return Rope(float(theta), dim, interleaved, scaling)


def read_rope_of_layers(config: HfConfig, dim: int, kind: str, old_keys: dict[str, str], theta: float) -> Rope:
    """The RoPE of one of `layer_types`. `old_keys` gives the keys that older configs have it under, by usual name."""

    def part(source: dict[str, Any]) -> dict[str, Any]:
        by_kind = source.get("rope_parameters") or {}
        if not isinstance(by_kind, dict) or not all(name.endswith("_attention") for name in by_kind):
            raise config.error("rope_parameters", "rope_parameters should have an entry for each of layer_types.")
        entries = {usual: source.get(key) for usual, key in old_keys.items()} | {"rope_parameters": by_kind.get(kind)}
        return {name: value for name, value in entries.items() if value}

    own = HfConfig({_THETA: theta} | part(config.stored), part(config.overrides))
    rope, by_kind = read_rope(own, dim), config.get("rope_parameters", {})
    config.known.update(old_keys.values())
    config.values = {name: value for name, value in config.values.items() if name not in old_keys.values()}
    config.values |= own.values | {"rope_parameters": by_kind | {kind: own.values["rope_parameters"]}}
    return rope


def _kind_of(rope: dict[str, Any], default: str = "default") -> str:
    return str(rope.get("rope_type") or rope.get("type", default))


def _are_sound(kind: str, numbers: dict[str, Any]) -> bool:
    needed = _NEEDED.get(kind)
    if not needed or not set(needed) <= numbers.keys() <= {*needed, *_OPTIONAL.get(kind, ())}:
        return False
    is_number = all(type(value) in (int, float) and value >= 0 for key, value in numbers.items() if key != "truncate")
    return is_number and all(numbers[key] for key in needed)


def _yarn(config: HfConfig, numbers: dict[str, Any]) -> Yarn:
    """The context is the factor times the original, whatever the config says: vLLM's table of angles ends there."""
    factor, original = numbers["factor"], numbers[_ORIGINAL]
    config.fixed("max_position_embeddings", int(factor * original))

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    mscale, all_dim = numbers.get("mscale", 0), numbers.get("mscale_all_dim", 0)
    magnitude = gain(mscale) / gain(all_dim) if mscale and all_dim else gain(1)
    truncate = bool(numbers.get("truncate", True))
    return Yarn(factor, original, numbers["beta_fast"], numbers["beta_slow"], truncate, magnitude, gain(all_dim) ** 2)
