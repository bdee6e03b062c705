"""Taking the keys that are not honoured out of a recipe: each is inert, or refused with its reason."""

from dataclasses import dataclass, field
from typing import Any, get_origin

from nemo_rl.config.overrides import spelled
from nemo_rl.config.problems import Problem
from nemo_rl.config.schema import Config, section_in
from nemo_rl.config.schema.kinds import kind_of
from nemo_rl.config.schema.section import Inert, Refused, Section, mark_of
from nemo_rl.config.tree import join, walk
from nemo_rl.config.validation import meant_keys

_OFF = "it is switched off"


@dataclass
class Sifted:
    inert: dict[str, str] = field(default_factory=dict)  # with the reasons
    refused: list[Problem] = field(default_factory=list)
    switched_off: list[str] = field(default_factory=list)  # sections that would be honoured


def sift(values: dict[str, Any]) -> Sifted:
    """Leaves in `values`, which are resolved, the honoured keys and the mistakes."""
    sifted = Sifted()
    _set_unused_environments_aside(values, sifted)
    _sift(values, Config, "", sifted)
    return sifted


def _sift(values: Any, section: type[Section], prefix: str, sifted: Sifted) -> None:
    for index, entry in enumerate(values) if isinstance(values, list) else ():
        _sift(entry, section, join(prefix, index), sifted)
    if not isinstance(values, dict):
        return
    if section.is_optional and values.get("enabled") is False:
        sifted.switched_off.append(prefix)
    for name, value in list(values.items()):
        key, known = join(prefix, name), section.model_fields.get(name)
        verdict = (mark_of(known, Inert) or mark_of(known, Refused)) if known else _verdict(key, value, section)
        verdict = section.unread(str(name), values) or verdict
        if isinstance(verdict, Inert):
            sifted.inert[key] = verdict.reason
            del values[name]
        elif isinstance(verdict, Refused):
            if known and not verdict.is_section:
                _require(key, value, known.default, verdict, sifted)
                values[name] = known.default
            else:
                _require_off(key, values.pop(name), verdict, sifted)
        elif known and (child := section_in(known.annotation)):
            by_name = get_origin(known.annotation) is dict and isinstance(value, dict)
            for own_key, own in ((join(key, n), v) for n, v in value.items()) if by_name else [(key, value)]:
                _sift(own, child, own_key, sifted)


def _verdict(key: str, value: Any, section: type[Section]) -> Inert | Refused | None:
    """On a key that the schema lacks. None: it is a mistake."""
    if kind := kind_of(key):
        return kind.verdict
    if isinstance(value, dict) and value.get("enabled") is False and not meant_keys(key, sure=True):
        return Inert(_OFF)
    return section.other_keys


def _require(key: str, value: Any, accepted: Any, verdict: Refused, sifted: Sifted) -> None:
    if value != accepted and (accepted or _is_on(value, verdict)):
        remedy = f"Remove it, or set it to {spelled(accepted)}."
        sifted.refused.append(Problem(key, f"Refused: {verdict.reason}.", remedy))


def _require_off(key: str, value: Any, verdict: Refused, sifted: Sifted) -> None:
    if not _is_on(value, verdict):
        sifted.inert[key] = _OFF
        return
    has_switch = isinstance(value, dict) and "enabled" in value
    remedy = "Switch the section off, or remove it." if has_switch else "Remove it."
    fixes = ({f"{key}.enabled": False},) if has_switch else ()
    sifted.refused.append(Problem(key, f"Refused: {verdict.reason}.", remedy, fixes=fixes))


def _is_on(value: Any, verdict: Refused) -> bool:
    if value in (None, "None", [], {}, *verdict.neutral):
        return False
    if isinstance(value, dict) and "enabled" in value:
        return bool(value["enabled"])
    if not (verdict.is_section and isinstance(value, dict)):
        return True
    return any(own is True for own in value.values())


def _set_unused_environments_aside(values: dict[str, Any], sifted: Sifted) -> None:
    environments = values.get("env")
    if not isinstance(environments, dict):
        return
    used = {"math"} | {str(name) for key, name in walk(values.get("data")) if key.endswith(".env_name")}
    for name, own in list(environments.items()):
        if kind := kind_of(key := f"env.{name}"):
            assert isinstance(kind.verdict, Refused)
            _require_off(key, name in used or own is True, kind.verdict, sifted)
            del environments[name]
        elif name not in used and isinstance(own, dict) and not own.keys() & {"reward", "step"}:
            sifted.inert[key] = "no data set uses it"
            del environments[name]
