"""Resolving `${...}`, after inheritance and overrides, so that an override reaches every key that follows it."""

import operator
import os
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from nemo_rl.config.problems import Problem, refuse
from nemo_rl.config.schema.distillation import TEACHERS
from nemo_rl.config.schema.keys import is_free_form, types_of
from nemo_rl.config.secrets import note_reference
from nemo_rl.config.tree import join, walk
from nemo_rl.errors import UserError

MAX_EXPANSIONS = 2_000
_REFERENCE = re.compile(r"\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")
_REMEDY = r"Name an existing key, as in ${grpo.seed}, or write \${ for plain text."


def _arithmetic(function: Any, left: Any, right: Any) -> Any:
    if not (isinstance(left, int | float) and isinstance(right, int | float)):
        raise TypeError(f"{left!r} and {right!r} must both be numbers")
    return function(left, right)


for _name, _function in {"add": operator.add, "mul": operator.mul, "div": operator.truediv, "max": max}.items():
    OmegaConf.register_new_resolver(_name, partial(_arithmetic, _function), replace=True)


@dataclass
class _EnvResolver:
    """OmegaConf's `oc.env` resolver, which also records the variables that it read."""

    read: dict[str, str] = field(default_factory=dict)
    gives_references: bool = False

    def __call__(self, name: str, *default: Any) -> str | None:
        if name not in os.environ:
            return oc.env(name, *default)
        self.read[name] = os.environ[name]
        return f"${{oc.env:{name}}}" if self.gives_references else os.environ[name]


_env_resolver = _EnvResolver()
OmegaConf.register_new_resolver("oc.env", _env_resolver, replace=True)


def _value(node: Any, name: Any, key: str) -> Any:
    """Resolves one entry. If environment variables gave text to it, that is noted, to be hidden later."""
    _env_resolver.read = {}
    value, types = node[name], types_of(key)
    if not (variables := dict(_env_resolver.read)) or (types and not {str, Any} & set(types)):
        return value
    is_name = str in types and (key.startswith(TEACHERS) or not is_free_form(key))
    if isinstance(value, str):
        note_reference(key, value, _reference(node, name, value, variables), variables, is_name)
    elif isinstance(value, DictConfig | ListConfig):  # from oc.decode
        source = next(iter(variables))
        for inner, text in walk(OmegaConf.to_container(value), key):
            if isinstance(text, str) and not is_name:
                note_reference(inner, text, f"${{oc.env:{source}}}", {source: text}, is_name)
    return value


def _reference(node: Any, name: Any, text: str, variables: dict[str, str]) -> str:
    """The entry with everything resolved except its `${oc.env:NAME}` references."""
    _env_resolver.gives_references = True
    try:
        return str(node[name])
    except OmegaConfBaseException:  # a variable went into a sum, or named a key
        for variable, value in variables.items():
            text = text.replace(value, f"${{oc.env:{variable}}}") if value else text
        return text
    finally:
        _env_resolver.gives_references = False


def resolve(values: dict[str, Any]) -> tuple[dict[str, Any], list[Problem]]:
    """Resolves every interpolation. A key that fails is null in the result, and gets a problem."""
    problems: list[Problem] = []

    def plain(node: Any, section: str) -> Any:
        if isinstance(node, DictConfig):
            return {name: entry(node, name, join(section, name)) for name in node}
        if isinstance(node, ListConfig):
            return [entry(node, index, join(section, index)) for index in range(len(node))]
        return node

    def entry(node: Any, name: Any, key: str) -> Any:
        try:
            return plain(_value(node, name, key), key)
        except OmegaConfBaseException as error:
            if unset := re.search(r"Environment variable '(.*)' not found", str(error)):
                problems.append(Problem(key, f"The environment variable {unset[1]} is not set.", "Export it."))
            elif shell := re.search(r"Interpolation key '([A-Z][A-Z\d_]*)' not found", str(error)):
                remedy = f"For the environment variable, write ${{oc.env:{shell[1]}}}."
                problems.append(Problem(key, f"The recipe has no key {shell[1]}.", remedy))
            else:
                problems.append(Problem(key, f"{str(error).splitlines()[0]}.", _REMEDY))

    _refuse_endless_expansion(values)
    try:
        return plain(OmegaConf.create(values), ""), problems
    except OmegaConfBaseException as error:
        raise refuse(_dotted(str(error.full_key)), f"{str(error).splitlines()[0]}.", _REMEDY) from None
    except RecursionError:
        raise UserError("An interpolation is nested too deeply.\n  Write its value out.") from None


def _dotted(key: str) -> str:
    return key.replace("[", ".").replace("]", "")


def _refuse_endless_expansion(values: dict[str, Any]) -> None:
    """OmegaConf would follow references that double at each level for ever."""
    entries, expansions = dict(walk(values)), 0
    texts = {key: value for key, value in entries.items() if isinstance(value, str) and "${" in value}
    for origin in texts:
        pending = [origin]
        while pending:
            key = pending.pop()
            for dots, name in _REFERENCE.findall(texts[key]):
                target = ".".join([*key.split(".")[: -len(dots)], _dotted(name)] if dots else [_dotted(name)])
                inside = dict(walk(entries.get(target), target))
                expansions += 1 + len(inside) + len(str(entries.get(target))) // 1000
                pending += [found for found in (target, *inside) if found in texts]
            if expansions > MAX_EXPANSIONS:
                cause = f"It refers to itself, or the recipe expands to more than {MAX_EXPANSIONS} values."
                raise refuse(origin, cause, "Write its value out.")
