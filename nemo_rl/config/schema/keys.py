"""The schema by dotted key: each key's field, types and default."""

from functools import lru_cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from nemo_rl.config.schema import Config
from nemo_rl.config.schema.algorithms import CRITIC_KEYS, defaults_of
from nemo_rl.config.schema.section import Follows, Section, keys_of, mark_of, section_in
from nemo_rl.config.tree import merged


def schema_keys() -> dict[str, FieldInfo]:
    return keys_of(Config)


def default_values(algorithm: str = "grpo") -> dict[str, Any]:
    """The defaults that lie under every recipe, so that `${...}` can name a key that no file sets."""
    values = section_defaults(Config)
    for name in (algorithm, *CRITIC_KEYS * (algorithm == "ppo")):
        section = section_in(Config.model_fields[name].annotation)
        assert section
        values[name] = section_defaults(section)
    return dict(merged(values, defaults_of(algorithm)))


def section_defaults(section: type[Section]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        if source := mark_of(field, Follows):
            values[name] = "${" + source.expression + "}"
        elif not field.is_required():
            default = field.get_default(call_default_factory=True)
            values[name] = list(default) if isinstance(default, tuple) else default
        elif (child := section_in(field.annotation)) and get_origin(field.annotation) is None:
            values[name] = section_defaults(child)
    return values


@lru_cache(maxsize=4096)
def types_of(key: str) -> list[Any]:
    """The types that a recipe's key, or the entries of its list, may have. Empty if the schema lacks the key."""
    types: list[Any] = [Config]
    for step in key.split("."):
        if Any in types:
            break
        if mapping := next((kind for kind in types if get_origin(kind) is dict), None):
            types = _members(get_args(mapping)[1])
        elif not step.isdigit():
            section = next(filter(None, map(section_in, types)), None)
            field = section.model_fields.get(step) if section else None
            types = _members(field.annotation) if field else []
    return types


def _members(annotation: Any) -> list[Any]:
    if get_origin(annotation) in (Union, UnionType):
        return [member for option in get_args(annotation) for member in _members(option)]
    return _members(get_args(annotation)[0]) if get_origin(annotation) in (Annotated, tuple) else [annotation]


def is_free_form(key: str) -> bool:
    """Whether `key` lies in a mapping whose names the schema leaves to the user, such as `vllm_kwargs`."""
    steps = key.split(".")
    if steps[0] == "env" and len(steps) > 1:
        steps = ["env", "*", *(step for step in steps[2:-1] if not step.isdigit()), *steps[2:][-1:]]
    fields = (schema_keys().get(".".join(steps[:depth])) for depth in range(1, len(steps)))
    annotations = [field.annotation for field in fields if field and not section_in(field.annotation)]
    return any(get_origin(member) is dict for annotation in annotations for member in _members(annotation))
