"""The base class of every section, and the marks for keys that are inert (accepted, with no effect) or refused."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from pydantic.fields import FieldInfo
from pydantic_core import PydanticCustomError

_PATHS = (
    "_dir",
    "_file",
    "_path",
    "model_name",
    "reward",
    "step",
    "custom",
    "function",
    "_runner",
    "_family",
)  # endings of path keys


@dataclass(frozen=True)
class Follows:
    expression: str


@dataclass(frozen=True)
class NullMeans:
    expression: str


@dataclass(frozen=True)
class Inert:
    reason: str


@dataclass(frozen=True)
class Refused:
    """Only the key's default is accepted. A refused section may hold anything while it is switched off."""

    reason: str
    is_section: bool = False
    neutral: tuple[Any, ...] = (False,)  # the values that, like null, ask for nothing


def with_known_home(path: str) -> str:
    if os.path.expanduser(path).startswith("~"):  # noqa: PTH111  # this one never raises
        raise ValueError("A path that starts with ~name needs a user of that name; a home folder is ~/")
    return path


def _marked(*marks: object, **field: Any) -> Any:
    info = Field(**field)
    info.metadata += marks
    return info


def follows(expression: str, null_too: bool = False) -> Any:
    """A key whose default is the interpolation `${expression}`."""
    return _marked(Follows(expression), NullMeans(expression)) if null_too else _marked(Follows(expression))


def or_else(default: Any, expression: str) -> Any:
    """A key for which null means `${expression}`."""
    return _marked(NullMeans(expression), default=default)


def inert(reason: str) -> Any:
    """A key of NeMo-RL's that cannot change a result here."""
    return _marked(Inert(reason), default=None, exclude=True)


def only(value: Any, reason: str) -> Any:
    """A key of NeMo-RL's whose other values are refused."""
    return _marked(Refused(reason), default=value)


def switched_off(reason: str) -> Any:
    """A section of NeMo-RL's that is refused when enabled, and inert otherwise."""
    return _marked(Refused(reason, is_section=True), default=None, exclude=True)


def mark_of[Mark](field: FieldInfo, kind: type[Mark]) -> Mark | None:
    return next((mark for mark in field.metadata if isinstance(mark, kind)), None)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )
    is_optional: ClassVar[bool] = False  # with `enabled: false`, nothing reads the rest
    other_keys: ClassVar[Refused | None] = None  # applies to keys that have no field and match no pattern

    @classmethod
    def unread(cls, name: str, values: dict[str, Any]) -> Inert | None:
        """Marks a key as inert if the section's other values leave it without effect."""
        return None

    @field_validator("*", mode="before")
    @classmethod
    def _check_any_value(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[str(info.field_name)]
        value = None if value == "None" else value  # NeMo-RL's recipes spell null this way too
        if isinstance(value, bool) and not {bool, Any} & {field.annotation, *get_args(field.annotation)}:
            raise PydanticCustomError("not_a_switch", "It is not a switch, so it cannot be true or false")
        if isinstance(value, int) and abs(value) >= 2**63:
            raise ValueError("It is too large")
        return with_known_home(value) if isinstance(value, str) and str(info.field_name).endswith(_PATHS) else value


def section_in(annotation: Any) -> type[Section] | None:
    """The class of the section that a key holds, whether alone, in a list or in a mapping."""
    if isinstance(annotation, type) and get_origin(annotation) is None and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(section_in, get_args(annotation))), None)


@cache
def keys_of(section: type[Section], prefix: str = "") -> dict[str, FieldInfo]:
    """Every dotted key below a section. `*` stands for a name that the user chooses."""
    keys = {}
    for name, field in section.model_fields.items():
        keys[prefix + name] = field
        if child := section_in(field.annotation):
            keys |= keys_of(child, prefix + name + (".*." if get_origin(field.annotation) is dict else "."))
    return keys
