"""The base of every section, and the kinds of key: honoured, inert or refused."""

import os
from dataclasses import dataclass
from typing import Any, ClassVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from pydantic.fields import FieldInfo
from pydantic_core import PydanticCustomError

_PATHS = ("_dir", "_file", "_path", "model_name", "reward", "step", "custom", "_runner")  # how such keys end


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
    """Only the default is accepted, or for a section, anything while it is switched off."""

    reason: str
    is_section: bool = False
    neutral: tuple[Any, ...] = (False,)  # the values that, like null, ask for nothing


def _marked(*marks: object, **field: Any) -> Any:
    info = Field(**field)
    info.metadata += marks
    return info


def follows(expression: str, null_too: bool = False) -> Any:
    """A key whose default is the interpolation `${expression}`."""
    return _marked(Follows(expression), *[NullMeans(expression)] * null_too)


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
    other_keys: ClassVar[Refused | None] = None  # the verdict on keys that have neither a field nor a kind

    @classmethod
    def unread(cls, name: str, values: dict[str, Any]) -> Inert | None:
        """The verdict on a key that the section's other values leave without effect."""
        return None

    @field_validator("*", mode="before")
    @classmethod
    def _screen(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[str(info.field_name)]
        value = None if value == "None" else value  # NeMo-RL's recipes spell null this way too
        if isinstance(value, bool) and not {bool, Any} & {field.annotation, *get_args(field.annotation)}:
            raise PydanticCustomError("not_a_switch", "It is not a switch, so it cannot be true or false")
        if isinstance(value, int) and abs(value) >= 2**63:
            raise ValueError("It is too large")
        is_path = str(info.field_name).endswith(_PATHS)
        if is_path and isinstance(value, str) and os.path.expanduser(value).startswith("~"):  # noqa: PTH111
            raise ValueError("A path that starts with ~name needs a user of that name; a home folder is ~/")
        return value
