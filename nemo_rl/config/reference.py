"""Writes docs/config.md from the schema: `python -m nemo_rl.config.reference > docs/config.md`."""

import json
from itertools import groupby
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from nemo_rl.config.schema import schema_keys, section_in
from nemo_rl.config.schema.section import Follows, Inert, Refused, mark_of

_INTRODUCTION = """# Config reference

Generated from the schema by `python -m nemo_rl.config.reference`. [recipes.md](recipes.md) explains how keys are set.
An *inert* key is accepted and cannot change a result; a run lists those that its recipe sets. A *refused* key is an
error, except at the value shown.
"""
_TYPE_NAMES = {bool: "true, false", int: "integer", float: "number", str: "text", NoneType: "null"}


def render() -> str:
    # Training and validation data sets have the keys of data.default.
    keys = {k: field for k, field in schema_keys().items() if not k.startswith(("data.train.", "data.validation."))}
    leaves = [(*k.rpartition("."), field) for k, field in keys.items() if field.annotation is not _section(field)]
    sections = list(dict.fromkeys(section for section, *_ in leaves))
    leaves.sort(key=lambda leaf: sections.index(leaf[0]))
    parts = [_INTRODUCTION]
    for section, group in groupby(leaves, key=lambda leaf: leaf[0]):
        fields = {name: field for _, _, name, field in group}
        parts.append(f"## `{section}`\n" if section else "## Top level\n")
        parts += filter(None, (_honoured(fields), _not_honoured(fields)))
    return "\n".join(parts)


def _section(field: FieldInfo) -> Any:
    return section_in(field.annotation)


def _honoured(fields: dict[str, FieldInfo]) -> str:
    rows = [
        f"| `{name}` | {_type(field.annotation)} | {_default(field)} | {field.description or ''} |\n"
        for name, field in fields.items()
        if not (mark_of(field, Inert) or mark_of(field, Refused))
    ]
    return "| Key | Type | Default | Meaning |\n|---|---|---|---|\n" + "".join(rows) if rows else ""


def _not_honoured(fields: dict[str, FieldInfo]) -> str:
    names_by_verdict: dict[str, list[str]] = {}
    for name, field in fields.items():
        if inert := mark_of(field, Inert):
            names_by_verdict.setdefault(f"Inert, as {inert.reason}", []).append(f"`{name}`")
        elif refused := mark_of(field, Refused):
            accepted = "switched off" if refused.is_section else _default(field)
            names_by_verdict.setdefault(f"Refused, as {refused.reason}", []).append(f"`{name}` ({accepted})")
    return "".join(f"- {verdict}: {', '.join(names)}\n" for verdict, names in names_by_verdict.items())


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
    print(render(), end="")
