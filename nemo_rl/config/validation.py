"""Checking values against the schema, in words that a user can act on."""

import re
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nemo_rl.config.problems import Problem, RecipeError
from nemo_rl.config.schema import Config
from nemo_rl.config.schema.key_patterns import OTHER_VALUES, REAL_VALUES
from nemo_rl.config.schema.keys import schema_keys, types_of
from nemo_rl.config.tree import join
from nemo_rl.errors import closest

UNKNOWN = "This is an unknown key."
# What PEFT and other trainers call an adapter's settings. No spelling leads from these to ours.
_SYNONYMS = dict.fromkeys(["r", "rank", "lora_r", "lora_rank"], "dim") | {"lora_alpha": "alpha"}
_SYNONYMS |= {"beta": "reference_policy_kl_penalty"}
_PPO = ("ppo", "value")  # they repeat the keys of `grpo` and `policy`, which a slip elsewhere more likely means
_WITH_COMMAS = re.compile(r"-?([1-9]\d{0,2}(,\d{3})+|\d+(?P<fraction>,\d+([eE][-+]?\d+)?))")


def validate(values: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(values).with_correction_decided()
    except ValidationError as error:
        # A value that fits no member of a union fails once for each; the first says enough.
        problems = [_explain(details, values) for details in error.errors()]
        raise RecipeError({problem.key: problem for problem in reversed(problems)}.values()) from None


def _explain(details: ErrorDetails, values: dict[str, Any]) -> Problem:
    key = _written_key(details["loc"], values)
    choices = [choice for kind in types_of(key) if get_origin(kind) is Literal for choice in get_args(kind)]
    match details["type"]:
        case "extra_forbidden" | "invalid_key":
            return _unknown(key, details["input"])
        case "missing":
            return Problem(join(key, details["loc"][-1]), "This key is required.", "Add it.")
        case "literal_error" | "not_a_switch" if choices:
            return _other_value(key, details["input"], choices)
        case "not_a_switch" if str in types_of(key):
            return Problem(key, f"{details['msg']}.", "Give it text, in quotes if it is a word such as no or on.")
        case "float_parsing" | "int_parsing" if found := _WITH_COMMAS.fullmatch(str(details["input"])):
            remedy = "Write a decimal point, and no mark between thousands."
            fixes = ({key: float(found[0].replace(",", "."))},) if found["fraction"] else ()
            return Problem(key, "A number cannot hold a comma.", remedy, fixes=fixes)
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


def _other_value(key: str, value: Any, choices: list[Any]) -> Problem:
    *others, last = [*map(repr, choices), *["null"] * (type(None) in types_of(key) and not key[-1].isdigit())]
    expected = f"{', '.join(others)} or {last}" if others else last
    if isinstance(value, bool):
        return Problem(key, "It is not a switch, so it cannot be true or false.", f"Use {expected}.")
    names = {choice.lower(): choice for choice in choices if isinstance(choice, str)}
    if near := closest(str(value).lower(), names, cutoff=0.7):
        meant = names[near[0]]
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
    """The keys that an unknown key may be a misspelt or misplaced form of. `sure` asks for a closer match."""
    section, _, name = key.rpartition(".")
    steps = [step for step in section.split(".") if not step.isdigit()]
    pattern = ".".join(["env", "*", *steps[2:]] if steps[0] == "env" and len(steps) > 1 else steps)
    known = [known.rpartition(".") for known in schema_keys()]
    siblings = [leaf for parent, _, leaf in known if parent == pattern]
    known = [parts for parts in known if steps[0] in _PPO or parts[0].partition(".")[0] not in _PPO]
    elsewhere = [join(parent, leaf) for parent, _, leaf in known if leaf == name]
    if steps[0] != "env":  # a reward model repeats many of the policy's keys, which are the likelier
        elsewhere = [own for own in elsewhere if not own.startswith("env.")] or elsewhere
    if _SYNONYMS.get(name) in siblings:
        return [join(section, _SYNONYMS[name])]
    if near := closest(name, siblings, cutoff=0.85 if elsewhere else 0.75 if sure else 0.6):
        return [join(section, near[0])]
    if elsewhere or sure:
        return elsewhere
    near = closest(name, [leaf for _, _, leaf in known], cutoff=0.85)  # many names are alike
    return [join(parent, leaf) for parent, _, leaf in known if [leaf] == near][:1]
