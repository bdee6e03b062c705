"""Reading what a user's function returns."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from nemo_rl.data.chats import is_message
from nemo_rl.environments.attempt import Reply


class RewardValue(NamedTuple):
    """What one reward says of one response."""

    number: float | None  # None: the reward does not apply
    parts: dict[str, float]  # the named numbers that it is the sum of
    logged: dict[str, float | str]  # these are no part of it


def is_number(value: Any) -> bool:
    try:
        return hasattr(value, "__float__") and math.isfinite(value)
    except TypeError:  # an array, or NumPy's text
        return False


def as_components(result: Any) -> dict[str, float]:
    """A reward's result as named numbers. A lone number gets the empty name."""
    named = result if isinstance(result, Mapping) else {"": result}
    if not named or not all(map(is_number, named.values())):
        raise TypeError(f"the reward returned {result!r:.80}, not a finite number or a mapping of them")
    return {str(name): float(value) for name, value in named.items()}


def as_value(result: Any) -> RewardValue:
    named = as_components(result)
    return RewardValue(sum(named.values()), {name: value for name, value in named.items() if name}, {})


def as_logged(values: Mapping[Any, Any]) -> dict[str, float | str]:
    """Numbers become metrics. Anything else is kept as text, except None."""
    return {str(name): float(v) if is_number(v) else str(v) for name, v in values.items() if v is not None}


def as_reply(result: Any) -> Reply:
    if not isinstance(result, Reply):
        raise TypeError(f"the step returned {result!r:.80}, not a Reply")
    if not isinstance(result.messages, list | tuple) or not all(map(is_message, result.messages)):
        raise TypeError(f"the reply's messages are {result.messages!r:.80}, not a list with a role and text in each")
    strings = result.stop_strings
    if isinstance(strings, str) or not all(isinstance(text, str) and text for text in strings or ()):
        raise TypeError(f"the reply's stop strings are {strings!r:.80}, not a list of texts")
    return replace(result, reward=as_components(result.reward))
