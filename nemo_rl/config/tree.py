"""A recipe as written: nested values, and where each key came from."""

import json
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

from nemo_rl.config.problems import Origin
from nemo_rl.config.secrets import concealed, note_spelled_out

REPLACE_MARKER = "_override_"


def join(section: str, name: object) -> str:
    return f"{section}.{name}" if section else str(name)


def walk(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key below `value`, parents first."""
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for name, child in children:
        yield join(key, name), child
        yield from walk(child, join(key, name))


def merged(base: Any, update: Any) -> Any:
    """Mappings merge deeply, unless marked `_override_`; anything else replaces. `???` keeps what is there."""
    if not isinstance(update, dict):
        return base if update == "???" and base is not None else update
    result = dict(base) if isinstance(base, dict) and not update.get(REPLACE_MARKER) else {}
    for name, value in update.items():
        if name != REPLACE_MARKER:
            result[name] = merged(result.get(name), value)
    return result


def origin_of(place: str, key: str, value: Any, layer: int = 0) -> Origin:
    if isinstance(value, dict | list):
        return Origin(place, None, layer)
    note_spelled_out(key, value)
    text = value if isinstance(value, str) and value.isprintable() and value else json.dumps(value, default=str)
    if len(text) > 80:
        text = concealed(text)[:77] + "..."  # half a secret would not be found later
    return Origin(place, text, layer)


@dataclass
class Tree:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    history: set[tuple[str, Origin]] = field(default_factory=set)  # includes keys that were replaced or removed

    def update(self, other: "Tree") -> None:
        self.values = merged(self.values, other.values)
        self.history |= other.history | set(other.origins.items())
        origins = self.origins | other.origins
        self.origins = {key: origins[key] for key, _ in walk(self.values) if key in origins}

    def last_layer(self, *keys: str) -> int:
        """The latest file, or the command line, that set one of the keys. 0 if none is set."""
        return max((self.origins[key].layer for key in keys if key in self.origins), default=0)

    def holder(self, key: str) -> Any:
        """The mapping or list that `key` is, or would be, an entry of; None if there is none."""
        section = key.rpartition(".")[0]
        return dict(walk(self.values)).get(section) if section else self.values

    def remove(self, keys: Container[str]) -> None:
        def without(value: Any, section: str) -> Any:
            if isinstance(value, dict):
                return {k: without(v, join(section, k)) for k, v in value.items() if join(section, k) not in keys}
            if isinstance(value, list):
                return [without(v, join(section, i)) for i, v in enumerate(value) if join(section, i) not in keys]
            return value

        self.values = without(self.values, "")
        self.origins = {key: self.origins[key] for key, _ in walk(self.values) if key in self.origins}
