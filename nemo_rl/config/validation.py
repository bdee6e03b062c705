"""Checking values against the schema, in words that a user can act on."""

import difflib
import re
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nemo_rl.config.problems import Problem, RecipeError
from nemo_rl.config.schema import Config, schema_keys
from nemo_rl.config.schema.kinds import OTHER_VALUES, REAL_VALUES
from nemo_rl.config.tree import join

UNKNOWN = "This is an unknown key."
# What PEFT and other trainers call an adapter's settings. No spelling leads from these to ours.
_SYNONYMS = dict.fromkeys(["r", "rank", "lora_r", "lora_rank"], "dim") | {"lora_alpha": "alpha"}


def validate(values: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(values).with_correction_decided()
    except ValidationError as error:
        # A value that fits no member of a union fails once for each; the first says enough.
        problems = [_explain(details, values) for details in error.errors()]
        raise RecipeError({problem.key: problem for problem in reversed(problems)}.values()) from None


def _explain(details: ErrorDetails, values: dict[str, Any]) -> Problem:
    key = _written_key(details["loc"], values)
    match details["type"]:
        case "extra_forbidden" | "invalid_key":
            return _unknown(key, details["input"])
        case "missing":
            return Problem(join(key, details["loc"][-1]), "This key is required.", "Add it.")
        case "literal_error":
            return _other_value(key, details["input"], details["ctx"]["expected"])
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


def _other_value(key: str, value: Any, expected: str) -> Problem:
    choices = {choice.lower(): choice for choice in re.findall(r"'(.*?)'", expected)}
    if near := difflib.get_close_matches(str(value).lower(), choices, n=1, cutoff=0.7):
        meant = choices[near[0]]
        if not REAL_VALUES.fullmatch(str(value)):
            return Problem(key, f"It should be {expected}.", f"Did you mean {meant}?", fixes=({key: meant},))
    reason = OTHER_VALUES.get(key.rpartition(".")[2])
    return Problem(key, f"Refused: {reason}." if reason else "This is not one of its values.", f"Use {expected}.")


def _unknown(key: str, value: Any) -> Problem:
    meant = meant_keys(key)
    if not meant:
        remedy = "Remove it; docs/config.md lists the keys."
    elif meant[0].rpartition(".")[2] == key.rpartition(".")[2]:
        remedy = f"It belongs at {' or '.join(meant)}."
    else:
        remedy = f"Did you mean {meant[0]}?"
    return Problem(key, UNKNOWN, remedy, fixes=({key: ..., meant[0]: value},) if len(meant) == 1 else ())


def meant_keys(key: str, sure: bool = False) -> list[str]:
    """What an unknown key may be a misspelling or a misplacing of."""
    section, _, name = key.rpartition(".")
    steps = [step for step in section.split(".") if not step.isdigit()]
    pattern = "env.*" if steps[0] == "env" and len(steps) == 2 else ".".join(steps)
    known = [known.rpartition(".") for known in schema_keys()]
    siblings = [leaf for parent, _, leaf in known if parent == pattern]
    elsewhere = [join(parent, leaf) for parent, _, leaf in known if leaf == name]
    if _SYNONYMS.get(name) in siblings:
        return [join(section, _SYNONYMS[name])]
    if near := difflib.get_close_matches(name, siblings, n=1, cutoff=0.85 if elsewhere else 0.75 if sure else 0.6):
        return [join(section, near[0])]
    if elsewhere or sure:
        return elsewhere
    near = difflib.get_close_matches(name, [leaf for _, _, leaf in known], n=1, cutoff=0.85)  # many names are alike
    return [join(parent, leaf) for parent, _, leaf in known if [leaf] == near][:1]
