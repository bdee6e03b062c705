"""The base of every section, and the kinds of key: honoured, inert or refused."""

from dataclasses import dataclass
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from pydantic.fields import FieldInfo
from pydantic_core import PydanticCustomError


@dataclass(frozen=True)
class Follows:
    expression: str


@dataclass(frozen=True)
class Inert:
    reason: str


@dataclass(frozen=True)
class Refused:
    """Only the default is accepted, or for a section, anything while it is switched off."""

    reason: str
    is_section: bool = False


def _marked(mark: object, **field: Any) -> Any:
    info = Field(**field)
    info.metadata.append(mark)
    return info


def follows(expression: str) -> Any:
    """A key whose default is the interpolation `${expression}`."""
    return _marked(Follows(expression))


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

    @field_validator("*", mode="before")
    @classmethod
    def _screen(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[str(info.field_name)]
        value = None if value == "None" else value  # NeMo-RL's recipes spell null this way too
        if refused := mark_of(field, Refused):
            _enforce(refused, field.default, value)
        elif isinstance(value, bool) and not {bool, Any} & {field.annotation, *get_args(field.annotation)}:
            raise ValueError("It is not a switch, so it cannot be true or false")
        return value


def _enforce(refused: Refused, default: Any, value: Any) -> None:
    if refused.is_section:
        accepted = value is None or (isinstance(value, dict) and not _is_on(value))
        remedy = "Switch the section off, or remove it."
    else:
        accepted = value == default or not (value or default)
        remedy = f"Remove it, or set it to {str(default).lower() if default is not None else 'null'}."
    if not accepted:
        raise PydanticCustomError("refused", "{cause}", {"cause": f"Refused: {refused.reason}.", "remedy": remedy})


def _is_on(section: dict[str, Any]) -> bool:
    return bool(section["enabled"]) if "enabled" in section else any(value is True for value in section.values())
