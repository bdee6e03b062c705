"""A config's rotary embedding."""

import math
from typing import Any

from nemo_rl.models.architecture import Llama3Scaling, Rope, Yarn
from nemo_rl.models.hf_config import HfConfig

_ORIGINAL, _SHARE = "original_max_position_embeddings", "partial_rotary_factor"
_SPELLINGS = ("rope_parameters", "rope_scaling")
_NEEDED = {
    "default": ("rope_theta",),
    "llama3": ("rope_theta", "factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": ("rope_theta", "factor", _ORIGINAL),
}
_TURNS = {"beta_fast": 32, "beta_slow": 1}
_OPTIONAL = {"yarn": (*_TURNS, "mscale", "mscale_all_dim", "truncate")}
# Multimodal RoPE deals the pairs out to time, height and width. In text all three are the position.
_UNUSED = ("type", "rope_type", _SHARE, "mrope_section", "mrope_interleaved")


def read_rope(config: HfConfig, dim: int, interleaved: bool = False, share: float | None = None) -> Rope:
    """Leaves one spelling in the config: with both the old and the new, engines differ on which wins.

    `share` is the default part of a head that is turned, in a family that can turn less than all.
    """
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    config.known.update(_SPELLINGS)
    rope: dict[str, Any] = {key: config.number(key, own) for key, own in (("rope_theta", 1e4), (_SHARE, share or 1))}
    for part in (
        own.get(key) or {} for own in (config.stored, config.overrides) for key in _SPELLINGS if config.get(key)
    ):
        if not isinstance(part, dict):
            raise config.error(name, f"{name} should be a mapping.")
        is_another = _kind_of(part, _kind_of(rope)) != _kind_of(rope)
        rope = {key: own for key, own in rope.items() if key in ("rope_theta", _SHARE) or not is_another} | part
    rope |= {key: config.overrides[key] for key in ("rope_theta", _SHARE) if config.overrides.get(key)}
    kind = _kind_of(rope)
    numbers = {key: value for key, value in rope.items() if key not in _UNUSED and value is not None}
    if not _are_sound(kind, numbers):
        kinds = "; ".join(f"{kind} with {', '.join(keys)}" for kind, keys in _NEEDED.items())
        raise config.lacks(name, f"RoPE is {kind} with {numbers}. These are implemented: {kinds}.")
    numbers |= {key: numbers.get(key) or own for key, own in _TURNS.items() if kind == "yarn"}
    if rope[_SHARE] != 1 and not (share and type(rope[_SHARE]) is float and 0 < rope[_SHARE] < 1):
        raise config.lacks(_SHARE, f"{_SHARE} is {rope[_SHARE]}, which is not implemented for this family.")
    if (dim := int(dim * rope[_SHARE])) % 2 or not dim:
        key = "qk_rope_head_dim" if interleaved else "head_dim"
        raise config.error(key, f"RoPE turns pairs, and has {dim} values.")

    config.values = {k: v for k, v in config.values.items() if k not in ("rope_theta", "rope_scaling", _SHARE)}
    partial = {_SHARE: rope[_SHARE]} if share else {}
    config.values |= partial | {"rope_parameters": {"rope_type": kind, **numbers, **partial}}
    theta, *rest = (numbers[key] for key in _NEEDED[kind])
    scaling = _yarn(config, numbers) if kind == "yarn" else Llama3Scaling(*rest) if rest else None
    return Rope(float(theta), dim, interleaved, scaling)


def _kind_of(rope: dict[str, Any], default: str = "default") -> str:
    return str(rope.get("rope_type") or rope.get("type", default))


def _are_sound(kind: str, numbers: dict[str, Any]) -> bool:
    needed = _NEEDED.get(kind)
    if not needed or not set(needed) <= numbers.keys() <= {*needed, *_OPTIONAL.get(kind, ())}:
        return False
    is_number = all(type(own) in (int, float) and own >= 0 for key, own in numbers.items() if key != "truncate")
    return is_number and all(numbers[key] for key in needed)


def _yarn(config: HfConfig, numbers: dict[str, Any]) -> Yarn:
    """The context is the factor times the original, whatever the config says: vLLM's table of angles ends there."""
    factor, original = numbers["factor"], numbers[_ORIGINAL]
    config.fixed("max_position_embeddings", int(factor * original))

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    turned, whole = numbers.get("mscale", 0), numbers.get("mscale_all_dim", 0)
    turns = numbers["beta_fast"], numbers["beta_slow"]
    magnitude = gain(turned) / gain(whole) if turned and whole else gain(1)
    return Yarn(factor, original, *turns, bool(numbers.get("truncate", True)), magnitude, gain(whole) ** 2)
