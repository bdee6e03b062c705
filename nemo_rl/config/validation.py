"""Checking values against the schema, in words that a user can act on."""

import difflib
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nemo_rl.config.problems import Problem, RecipeError
from nemo_rl.config.schema import Config, schema_keys
from nemo_rl.config.tree import join


def validate(values: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        # A value that fits no member of a union fails once for each; the first says enough.
        problems = [_explain(details, values) for details in error.errors()]
        raise RecipeError({problem.key: problem for problem in reversed(problems)}.values()) from None


def _explain(details: ErrorDetails, values: dict[str, Any]) -> Problem:
    key = _written_key(details["loc"], values)
    match details["type"]:
        case "extra_forbidden" | "invalid_key":
            return Problem(key, "This is an unknown key.", _suggestion(key))
        case "missing":
            return Problem(join(key, details["loc"][-1]), "This key is required.", "Add it.")
        case "refused":
            return Problem(key, details["ctx"]["cause"], details["ctx"]["remedy"])
        case "model_type" | "dict_type":
            return Problem(key, "This is a section, not a value.", "Give it keys, or remove it.")
    cause = details["msg"].replace("Input should", "It should").removeprefix("Value error, ")
    return Problem(key, f"{cause}.", "Correct the value; docs/config.md describes each key.")


def _written_key(location: tuple[int | str, ...], values: Any) -> str:
    """Pydantic's location, without the steps that are not in the recipe (union members, a lone entry's index)."""
    key = ""
    for step in location:
        in_list = isinstance(values, list) and isinstance(step, int)
        if in_list or (isinstance(values, dict) and step in values):
            key, values = join(key, step), values[step]
    return key


def _suggestion(key: str) -> str:
    section, _, name = key.rpartition(".")
    steps = [step for step in section.split(".") if not step.isdigit()]
    pattern = "env.*" if steps[0] == "env" and len(steps) == 2 else ".".join(steps)
    known = [known.rpartition(".") for known in schema_keys()]
    siblings = [leaf for parent, _, leaf in known if parent == pattern]
    elsewhere = [join(parent, leaf) for parent, _, leaf in known if leaf == name]
    if near := difflib.get_close_matches(name, siblings, n=1, cutoff=0.85 if elsewhere else 0.6):
        return f"Did you mean {join(section, near[0])}?"
    if elsewhere:
        return f"It belongs at {' or '.join(elsewhere)}."
    if near := difflib.get_close_matches(name, [leaf for _, _, leaf in known], n=1):
        return f"Did you mean {next(join(parent, leaf) for parent, _, leaf in known if leaf == near[0])}?"
    return "Remove it; docs/config.md lists the keys."
