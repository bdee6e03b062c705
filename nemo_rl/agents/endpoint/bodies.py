"""Parsing an episode's requests. Of a history that repeats the bytes of an earlier one, only the rest is parsed."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import msgspec

from nemo_rl.agents.endpoint.fields import Json, parse
from nemo_rl.agents.endpoint.histories import KEPT

_unparsed_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@dataclass(eq=False)
class _Parsed:
    opening: bytes  # a list's text, with a comma in place of its closing bracket
    items: list[Any]


class Bodies:
    def __init__(self) -> None:
        self._recent = deque[_Parsed](maxlen=KEPT)

    def parse(self, body: bytes) -> Json:
        fields = parse(body, "body", _unparsed_fields)
        name = "input" if "input" in fields else "messages"
        text = bytes(fields.get(name, b""))
        if known := next((old for old in self._recent if text.startswith(old.opening)), None):
            rest = msgspec.Raw(b"[" + text[len(known.opening) :])
            value = parse(msgspec.json.encode(fields | {name: rest}), "body")
            value[name] = known.items + value[name]
            self._recent.remove(known)
        else:
            value = parse(body, "body")
        if isinstance(items := value.get(name), list):
            self._recent.appendleft(_Parsed(text[:-1].rstrip() + b",", items))
        return value
