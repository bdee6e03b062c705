"""Command-line overrides, in Hydra's grammar: `a.b=1`, `+a.b=1`, `++a.b=1` and `~a.b`."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from nemo_rl.config.problems import Change, Origin, Problem
from nemo_rl.config.schema.keys import is_free_form
from nemo_rl.config.secrets import with_references
from nemo_rl.config.tree import Tree, merged, origin_of, walk

if TYPE_CHECKING:
    from hydra.core.override_parser.types import Override

PLACE, LAYER = "command line", 1_000
_NO_OVERRIDE = (
    "This is not an override.",
    """Write key=value. Quote a value that holds `=`, `,`, `>`, quotes or brackets: "key='a=b'".""",
)


def as_overrides(change: Change) -> tuple[str, ...]:
    return tuple(
        f"~{key}" if value is ... else f"{'++' * is_free_form(key)}{key}={spelled(with_references(value, key))}"
        for key, value in change.items()
    )


def spelled(value: Any) -> str:
    """A value as it is written in an override."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{spelled(child)}" for name, child in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(spelled, value))}]"
    if isinstance(value, str):
        from hydra.core.override_parser.types import Quote, QuotedString

        is_plain = re.fullmatch(r"(?i)(?!(null|true|false|inf|nan)$)[a-z_/][\w./-]*", value, re.ASCII)
        return value if is_plain else QuotedString(value, Quote.single).with_quotes()
    return "null" if value is None else str(value).lower()


def apply_overrides(tree: Tree, texts: Sequence[str]) -> Iterator[tuple[Problem, Origin]]:
    """Applies the valid overrides to `tree`, and yields a problem for each of the others."""
    for text in texts:
        from nemo_rl.config.override_parser import parse_override  # slow, and often not needed

        override = parse_override(text)
        if mistake := _apply(tree, override) if override else _NO_OVERRIDE:
            yield Problem(text, *mistake), Origin(PLACE)


def _apply(tree: Tree, override: "Override") -> tuple[str, str] | None:
    """Returns a cause and a remedy if the override is wrong."""
    key, present = override.get_key_element().lstrip("+~"), dict(walk(tree.values))
    if override.is_sweep_override():
        return "Commas make a sweep, and a run takes one value.", "Write a number as 0.5, a list as [a,b], or quote it."
    value = override.value()
    if override.is_delete():
        if key not in present:
            return "The recipe does not set this key.", "Leave the override out."
        if value is not None and value != present[key]:
            return f"The key's value is {present[key]}.", f"Write ~{key} to delete it whatever its value."
        tree.remove({key})
    elif value == "" and not str(override.input_line).rstrip().endswith(("'", '"')):
        return "It has no value.", f"""Is a variable unset? For empty text, write "{key}=''"."""
    elif override.is_add() and key in present and not isinstance(value, dict):
        return "`+` adds a key, and the recipe already sets this one.", "Drop the `+`, or write `++`."
    elif not (override.is_add() or override.is_force_add()) and key not in present and is_free_form(key):
        return "The recipe does not set this key.", f"Write +{key}=... to add it."
    else:
        return _assign(tree, key, value)
    return None


def _assign(tree: Tree, key: str, value: Any) -> tuple[str, str] | None:
    names = key.split(".")
    holder: Any = tree.values
    for depth, name in enumerate(names, start=1):
        index: Any = name
        if isinstance(holder, list):
            if not name.isdigit() or int(name) >= len(holder):
                return f"{'.'.join(names[: depth - 1])} is a list of {len(holder)}.", "Name an entry by number, from 0."
            index = int(name)
        current = holder[index] if isinstance(holder, list) else holder.get(index)
        if depth == len(names):
            holder[index] = merged(current, value)
        elif not isinstance(current, dict | list):
            holder[index] = {}
            tree.origins[".".join(names[:depth])] = Origin(PLACE, None, LAYER)
        holder = holder[index]
    tree.update(Tree({}, {k: origin_of(PLACE, k, v, LAYER) for k, v in [(key, value), *walk(value, key)]}))
    return None
