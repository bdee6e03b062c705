"""Resolving `${...}`, after inheritance and overrides, so that an override reaches every key that follows it."""

import operator
import re
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl.config.problems import Problem, refuse
from nemo_rl.config.tree import join, walk
from nemo_rl.errors import UserError

MAX_EXPANSIONS = 2_000
_REFERENCE = re.compile(r"\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")
_REMEDY = r"Name an existing key, as in ${grpo.seed}, or write \${ for plain text."


def _numeric(function: Any) -> Callable[[Any, Any], Any]:
    def resolver(left: Any, right: Any) -> Any:
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            raise TypeError(f"{left!r} and {right!r} must both be numbers")
        return function(left, right)

    return resolver


for _name, _function in {"add": operator.add, "mul": operator.mul, "div": operator.truediv, "max": max}.items():
    OmegaConf.register_new_resolver(_name, _numeric(_function), replace=True)


def resolve(values: dict[str, Any]) -> tuple[dict[str, Any], list[Problem]]:
    """A key that does not resolve is null in the result, and has a problem."""
    problems: list[Problem] = []

    def plain(node: Any, section: str) -> Any:
        if isinstance(node, DictConfig):
            return {name: entry(node, name, join(section, name)) for name in node}
        if isinstance(node, ListConfig):
            return [entry(node, index, join(section, index)) for index in range(len(node))]
        return node

    def entry(node: Any, name: Any, key: str) -> Any:
        try:
            return plain(node[name], key)
        except OmegaConfBaseException as error:
            if unset := re.search(r"Environment variable '(.*)' not found", str(error)):
                problems.append(Problem(key, f"The environment variable {unset[1]} is not set.", "Export it."))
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
