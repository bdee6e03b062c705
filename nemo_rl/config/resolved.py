"""The final config, with where each value came from."""

import math
from collections.abc import Iterator
from typing import Any

import yaml

from nemo_rl.config.recipe import Recipe
from nemo_rl.config.schema.keys import schema_keys
from nemo_rl.config.schema.section import Follows, mark_of
from nemo_rl.config.secrets import concealed
from nemo_rl.config.tree import join, walk


def sources(recipe: Recipe) -> dict[str, dict[str, Any]]:
    """The value and the origin of each dotted key."""
    leaves = ((key, value) for key, value in walk(recipe.config.settings()) if not _has_keys(value))
    return {key: {"value": value, "from": _source(key, recipe)} for key, value in leaves}


def as_yaml(recipe: Recipe) -> str:
    """The config as YAML that loads as a recipe, with each value's origin in a comment."""

    def lines(values: dict[str, Any], section: str) -> Iterator[str]:
        for name, value in values.items():
            key, label = join(section, name), f"{_scalar(name)}:"
            if not _has_keys(value):
                yield f"{label} {_scalar(value)}  # {' '.join(_source(key, recipe).splitlines())}"
            elif isinstance(value, dict):
                yield from (label, *(f"  {line}" for line in lines(value, key)))
            else:
                yield label
                for index, entry in enumerate(value):
                    yield from ("  -", *(f"    {line}" for line in lines(entry, join(key, index))))

    return "\n".join(lines(recipe.config.settings(), ""))


def _has_keys(value: Any) -> bool:
    entries = value if isinstance(value, list) else [value]
    return bool(value) and all(isinstance(entry, dict) and entry for entry in entries)


def _scalar(value: Any) -> str:
    style = '"' if isinstance(value, str) and not value.isprintable() else None
    text = yaml.safe_dump(value, default_flow_style=True, default_style=style, width=math.inf, allow_unicode=True)
    return text.removesuffix("...\n").strip()


def _source(key: str, recipe: Recipe) -> str:
    unindexed = key.replace(".0.", ".", 1)  # one data set is written without a list
    origin = recipe.origins.get(key) or recipe.origins.get(unindexed)
    if origin and not recipe.is_invalid(unindexed):
        return origin.place + (concealed(f", as {origin.text}") if "${" in (origin.text or "") else "")
    follows = mark_of(schema_keys()[key], Follows) if key in schema_keys() else None
    return f"default, ${{{follows.expression}}}" if follows else "default"
