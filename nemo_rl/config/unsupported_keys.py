"""Removing NeMo-RL's unsupported keys from a recipe. Each is either inert, or refused with a reason."""

from dataclasses import dataclass, field
from typing import Any, get_origin

from nemo_rl.config.overrides import spelled
from nemo_rl.config.problems import Problem
from nemo_rl.config.schema import Config
from nemo_rl.config.schema.key_patterns import verdict_by_pattern
from nemo_rl.config.schema.section import Inert, Refused, Section, mark_of, section_in
from nemo_rl.config.tree import join, walk
from nemo_rl.config.validation import meant_keys

_OFF = "it is switched off"
SCORERS = {"reward", "rewards", "step", "model_name", "function", "command"}


@dataclass
class UnsupportedKeys:
    inert: dict[str, str] = field(default_factory=dict)  # the reason, by key
    refused: list[Problem] = field(default_factory=list)
    switched_off: list[str] = field(default_factory=list)  # supported sections with `enabled: false`


def remove_unsupported(values: dict[str, Any]) -> UnsupportedKeys:
    """Changes the resolved `values` so that only supported keys, and mistakes, remain."""
    found = UnsupportedKeys()
    _remove_unused_environments(values, found)
    _remove_from(values, Config, "", found)
    return found


def _remove_from(values: Any, section: type[Section], prefix: str, found: UnsupportedKeys) -> None:
    for index, entry in enumerate(values) if isinstance(values, list) else ():
        _remove_from(entry, section, join(prefix, index), found)
    if not isinstance(values, dict):
        return
    if section.is_optional and values.get("enabled") is False:
        found.switched_off.append(prefix)
    for name, value in list(values.items()):
        key, known = join(prefix, name), section.model_fields.get(name)
        verdict = (mark_of(known, Inert) or mark_of(known, Refused)) if known else _verdict(key, value, section)
        verdict = section.unread(str(name), values) or verdict
        if isinstance(verdict, Inert):
            found.inert[key] = verdict.reason
            del values[name]
        elif isinstance(verdict, Refused):
            if known and not verdict.is_section:
                if value != known.default and (known.default or _is_on(value, verdict)):
                    remedy = f"Remove it, or set it to {spelled(known.default)}."
                    found.refused.append(Problem(key, f"Refused: {verdict.reason}.", remedy))
                values[name] = known.default
            else:
                _require_off(key, values.pop(name), verdict, found)
        elif known and (child := section_in(known.annotation)):
            by_name = get_origin(known.annotation) is dict and isinstance(value, dict)
            for entry_key, entry in ((join(key, n), v) for n, v in value.items()) if by_name else [(key, value)]:
                _remove_from(entry, child, entry_key, found)


def _verdict(key: str, value: Any, section: type[Section]) -> Inert | Refused | None:
    """The verdict on a key that the schema lacks. None means that the key is a mistake."""
    if verdict := verdict_by_pattern(key):
        return verdict
    if isinstance(value, dict) and value.get("enabled") is False and not meant_keys(key, sure=True):
        return Inert(_OFF)
    return section.other_keys


def _require_off(key: str, value: Any, verdict: Refused, found: UnsupportedKeys) -> None:
    if not _is_on(value, verdict):
        found.inert[key] = _OFF
        return
    has_switch = isinstance(value, dict) and "enabled" in value
    remedy = "Switch the section off, or remove it." if has_switch else "Remove it."
    fixes = ({f"{key}.enabled": False},) if has_switch else ()
    found.refused.append(Problem(key, f"Refused: {verdict.reason}.", remedy, fixes=fixes))


def _is_on(value: Any, verdict: Refused) -> bool:
    if value in (None, "None", [], {}, *verdict.neutral):
        return False
    if isinstance(value, dict) and "enabled" in value:
        return bool(value["enabled"])
    if not (verdict.is_section and isinstance(value, dict)):
        return True
    return any(entry is True for entry in value.values())


def _remove_unused_environments(values: dict[str, Any], found: UnsupportedKeys) -> None:
    environments = values.get("env")
    if not isinstance(environments, dict):
        return
    used = {"math"} | {str(name) for key, name in walk(values.get("data")) if key.endswith(".env_name")}
    for name, section in list(environments.items()):
        if isinstance(verdict := verdict_by_pattern(key := f"env.{name}"), Refused):
            _require_off(key, name in used or section is True, verdict, found)
            del environments[name]
        elif name not in used and isinstance(section, dict) and not section.keys() & SCORERS:
            found.inert[key] = "no data set uses it"
            del environments[name]
