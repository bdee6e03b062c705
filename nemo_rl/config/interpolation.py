"""Resolving `${...}`, after inheritance and overrides, so that an override reaches every key that follows it."""

import operator
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from nemo_rl.config.problems import Problem, RecipeError, refuse
from nemo_rl.config.tree import join

MAX_TEXT = 100_000
MAX_VALUES = 20_000
_REMEDY = r"Name an existing key, as in ${grpo.seed}, or write \${ for plain text."


def _numeric(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def resolver(left: Any, right: Any) -> Any:
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            raise TypeError(f"{left!r} and {right!r} must both be numbers")
        return function(left, right)

    return resolver


for _name, _function in {"add": operator.add, "mul": operator.mul, "div": operator.truediv, "max": max}.items():
    OmegaConf.register_new_resolver(_name, _numeric(_function), replace=True)


def resolve(values: dict[str, Any]) -> dict[str, Any]:
    """Raises one error that names every key that does not resolve."""
    problems: list[Problem] = []
    budget = MAX_VALUES

    def plain(node: Any, section: str) -> Any:
        nonlocal budget
        budget -= 1
        if budget < 0 or (isinstance(node, str) and len(node) > MAX_TEXT):
            raise refuse(section, f"It expands past {MAX_VALUES} values or {MAX_TEXT} characters.", "Shorten it.")
        if isinstance(node, DictConfig):
            return {name: entry(node, name, join(section, name)) for name in node}
        if isinstance(node, ListConfig):
            return [entry(node, index, join(section, index)) for index in range(len(node))]
        return node

    def entry(node: Any, name: Any, key: str) -> Any:
        try:
            return plain(node[name], key)
        except MissingMandatoryValue:
            problems.append(Problem(key, "This key has no value yet.", f"Set it, or pass {key}=..."))
        except (OmegaConfBaseException, RecursionError) as error:
            problems.append(Problem(key, f"{str(error).splitlines()[0]}.", _REMEDY))

    try:
        resolved = plain(OmegaConf.create(values), "")
    except OmegaConfBaseException as error:
        key = str(error.full_key).replace("[", ".").replace("]", "")
        raise refuse(key, f"{str(error).splitlines()[0]}.", _REMEDY) from None
    if problems:
        raise RecipeError(problems)
    return resolved
