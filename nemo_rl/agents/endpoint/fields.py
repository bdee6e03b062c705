"""Reading a request's JSON, in which every field is either known or refused by name."""

import gc
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from nemo_rl.agents.chat import RefusedRequest
from nemo_rl.data.json_cursor import MAX_DEPTH

Json = dict[str, Any]
Kinds = Mapping[str, Any]  # for each name a type, or a tuple of types

NUMBER, TEXT = (int, float), (str, list)
_KIND_NAMES = {str: "a string", int: "an integer", float: "a number", bool: "a boolean", list: "a list"}
_TOO_DEEP = f"It is nested more than {MAX_DEPTH} levels deep."
_REMEDIES = dict.fromkeys(("response_format", "format"), " For structured output, force a tool.")
_REMEDIES["n"] = " Send a request for each response."
_decode = msgspec.json.Decoder(dict).decode


def parse(text: bytes | str, name: str, decode: Callable[[bytes | str], Json] = _decode) -> Json:
    try:
        value = decode(text)
    except RecursionError:
        raise RefusedRequest(name, _TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RefusedRequest(name, f"It is not a JSON object: {error}.") from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (level := gc.get_referents(*level)):  # what the lists and dicts hold, without a loop in Python
            return value
    raise RefusedRequest(name, _TOO_DEEP)


@dataclass(frozen=True)
class Fields:
    """What an object may have. A field that is null counts as absent."""

    required: Kinds = field(default_factory=dict)
    optional: Kinds = field(default_factory=dict)
    no_effect: str = ""  # names, between spaces, of the fields that may hold anything
    only: Mapping[str, Any] = field(default_factory=dict)  # for each name, a list of the values that we support

    @cached_property
    def _kinds(self) -> dict[str, tuple[type, ...]]:
        kinds = {
            **self.required,
            **self.optional,
            **dict.fromkeys(self.no_effect.split(), (bool, dict, *NUMBER, *TEXT)),
        }
        return {name: kind if isinstance(kind, tuple) else (kind,) for name, kind in kinds.items()}

    def check(self, value: Any) -> Json:
        if type(value) is not dict:
            raise RefusedRequest("", "It must be an object.")
        kinds = self._kinds
        for name, item in value.items():
            if type(item) not in kinds.get(name, ()) and item is not None and item not in self.only.get(name, ()):
                raise RefusedRequest(name[:80], self._fault(name))
        for name in self.required:
            if value.get(name) is None:
                raise RefusedRequest(name, "It is missing.")
        return value

    def _fault(self, name: str) -> str:
        if name in self.only:
            values = " or ".join(map(json.dumps, self.only[name]))
            return f"This endpoint supports only {values}.{_REMEDIES.get(name, '')}"
        if name in self._kinds:
            return f"It must be {' or '.join(_KIND_NAMES.get(kind, 'an object') for kind in self._kinds[name])}."
        return "This endpoint does not support it. Leave it out."


def one_of(variants: Mapping[str, Fields], value: Any, tag: str = "type", default: str | None = None) -> str:
    """Checks an object as the variant that its tag names, and returns that name."""
    if type(value) is not dict:
        raise RefusedRequest("", "It must be an object.")
    name = value.get(tag) or default
    if type(name) is not str or name not in variants:
        raise RefusedRequest(tag, f"This endpoint does not support {name!r:.60}, only {', '.join(variants)}.")
    variants[name].check(value)
    return name


def within[T](owner: Json, name: str, read: Callable[[Any], T]) -> T | None:
    """Reads a field, if it is there. A refusal gets the field's name before its own."""
    try:
        return None if owner.get(name) is None else read(owner[name])
    except RefusedRequest as refusal:
        raise _under(name, refusal) from None


def each[T](owner: Json, name: str, read: Callable[[Any], T], start: int = 0) -> list[T]:
    """Reads the items of a list. A refusal gets the item's place before its own."""
    done: list[T] = []
    try:
        for item in (owner.get(name) or ())[start:]:
            done.append(read(item))
    except RefusedRequest as refusal:
        raise _under(f"{name}[{start + len(done)}]", refusal) from None
    return done


def _under(place: str, refusal: RefusedRequest) -> RefusedRequest:
    return RefusedRequest(f"{place}.{refusal.parameter}" if refusal.parameter else place, str(refusal))
