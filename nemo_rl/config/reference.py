"""Writes the lists of keys in docs/ from the schema: `python -m nemo_rl.config.reference`."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from nemo_rl.config.schema.key_patterns import KEY_PATTERNS, OTHER_VALUES
from nemo_rl.config.schema.keys import schema_keys
from nemo_rl.config.schema.section import Follows, Inert, Refused, mark_of, section_in

_INTRODUCTION = """# Config reference

Generated from the schema by `python -m nemo_rl.config.reference`. [recipes.md](recipes.md) explains how keys are set.
These keys are honoured. [migrating.md](migrating.md#keys-that-are-not-honoured) lists those that are inert or refused.
"""
_GENERATED = "<!-- The rest is written by `python -m nemo_rl.config.reference`. -->\n"
_AS_ANOTHER = (
    "data.train.",
    "data.validation.",
    "value.megatron_cfg.",
    "value.sequence_packing.",
    "value.dynamic_batching.",
)
_TYPE_NAMES = {bool: "true, false", int: "integer", float: "number", str: "text", NoneType: "null"}


def pages(docs: Path) -> dict[Path, str]:
    by_hand, _, _ = (docs / "migrating.md").read_text().partition(_GENERATED)
    return {docs / "config.md": _honoured(), docs / "migrating.md": by_hand + _GENERATED + _not_honoured()}


def _leaves() -> Iterator[tuple[str, str, FieldInfo]]:
    """Each key's section, name and field. A section that has the keys of another is left out."""
    for key, field in schema_keys().items():
        is_section = field.annotation is section_in(field.annotation)
        if not is_section and not key.startswith(_AS_ANOTHER):
            section, _, name = key.rpartition(".")
            yield section, name, field


def _honoured() -> str:
    rows: dict[str, str] = defaultdict(lambda: "| Key | Type | Default | Meaning |\n|---|---|---|---|\n")
    for section, name, field in _leaves():
        if not (mark_of(field, Inert) or mark_of(field, Refused)):
            meaning = " ".join((field.description or "").split())  # a line break would end the table
            rows[section] += f"| `{name}` | {_type(field.annotation)} | {_default(field)} | {meaning} |\n"
    tables = (f"## {f'`{section}`' if section else 'Top level'}\n\n{table}" for section, table in rows.items())
    return "\n".join([_INTRODUCTION, *tables])


def _not_honoured() -> str:
    names: dict[tuple[type, str, str], list[str]] = defaultdict(list)
    for section, name, field in _leaves():
        if verdict := mark_of(field, Inert) or mark_of(field, Refused):
            has_value = isinstance(verdict, Refused) and not verdict.is_section and field.default
            entry = f"`{name}` ({_default(field)})" if has_value else f"`{name}`"
            names[type(verdict), section, verdict.reason].append(entry)
    for keys in KEY_PATTERNS:
        names[type(keys.verdict), keys.section, keys.verdict.reason] += [f"`{name}`" for name in keys.names.split()]
    for key, field in schema_keys().items():
        if (child := section_in(field.annotation)) and child.other_keys:
            names[Refused, key, child.other_keys.reason].append("any other")
    for name, reason in OTHER_VALUES.items():
        names[Refused, "*", reason].append(f"`{name}`, at a value that config.md does not list")

    header = "| Section | Keys | Why |\n|---|---|---|\n"
    tables: dict[type, str] = {mark: f"\n### {mark.__name__}\n\n{header}" for mark in (Refused, Inert)}
    for (mark, section, reason), listed in sorted(names.items(), key=lambda entry: entry[0][1].lstrip("{")):
        tables[mark] += f"| {f'`{section}`' if section else 'Top level'} | {', '.join(listed)} | {reason} |\n"
    return "".join(tables.values())


def _default(field: FieldInfo) -> str:
    if source := mark_of(field, Follows):
        return f"`${{{source.expression}}}`"
    return "required" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"


def _type(annotation: Any) -> str:
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type(members[0])
    if origin in (Union, UnionType):
        return " or ".join(map(_type, members))
    if origin is Literal:
        return ", ".join(f"`{member}`" for member in members)
    if origin is tuple:
        return f"list of {_type(members[0])}"
    return _TYPE_NAMES.get(annotation, "mapping")


if __name__ == "__main__":
    for path, text in pages(Path("docs")).items():
        path.write_text(text)
