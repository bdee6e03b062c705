"""Checking that a user's function can be called, and reading what it returns."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from nemo_rl.config import Config
from nemo_rl.config.import_paths import import_function
from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.data.chats import is_message
from nemo_rl.environments.attempt import Reply
from nemo_rl.environments.errors import CallFailed


def scorer_path(config: EnvConfig) -> str:
    return config.step or config.reward or f"nemo_rl.environments.math.{config.math_verify_impl}"


def checked_import(key: str, path: str) -> Callable[..., Any]:
    try:
        return import_function(path)
    except (Exception, SystemExit) as error:  # importing runs the user's code
        cause = f"It cannot be imported: {CallFailed.of(error)}."
        raise refuse(key, cause, "Write module.function, or path/to/file.py:function.") from None


def check_scorer(name: str, config: EnvConfig) -> None:
    role = "step" if config.step else "reward"
    function = checked_import(key := f"env.{name}.{role}", scorer_path(config))
    if not (config.step and inspect.isclass(function)):
        check_function(key, scorer_path(config), "attempt", config.options)
    elif not callable(getattr(function, "step", None)):
        raise refuse(key, "The class has no method step.", "Define step(self, message_logs, metadata).")


def check_function(key: str, path: str, argument: str, options: Mapping[str, Any]) -> None:
    try:
        inspect.signature(checked_import(key, path)).bind(None, **options)
    except TypeError as error:
        section, _, role = key.rpartition(".")
        cause = f"It cannot be called with one {argument}{f' and {section}.options' * bool(options)}: {error}."
        raise refuse(key, cause, f"Define it as {role}({argument}, option=..., ...).") from None


def check_custom_functions(config: Config) -> None:
    """Checks the user's loss, advantage estimator and episode runners."""
    for key, path in config.functions().items():
        if key.endswith(".custom"):
            check_function(key, path, "batch", config.at(key.replace(".custom", ".options")))
        elif key.endswith(".episode_runner"):
            check_function(key, path, "episode", {})
            if not inspect.iscoroutinefunction(import_function(path)):
                raise refuse(key, "It is not an async function.", "Define it with `async def`.")


def as_reply(result: Any) -> Reply:
    if not isinstance(result, Reply):
        raise TypeError(f"the step returned {result!r:.80}, not a Reply")
    if not isinstance(result.messages, list | tuple) or not all(map(is_message, result.messages)):
        raise TypeError(f"the reply's messages are {result.messages!r:.80}, not a list with a role and text in each")
    strings = result.stop_strings
    if isinstance(strings, str) or not all(isinstance(text, str) and text for text in strings or ()):
        raise TypeError(f"the reply's stop strings are {strings!r:.80}, not a list of texts")
    return replace(result, reward=as_components(result.reward))


def as_components(result: Any) -> dict[str, float]:
    """A reward's result as named numbers. A lone number gets the empty name."""
    named = result if isinstance(result, Mapping) else {"": result}
    if not named or not all(hasattr(value, "__float__") and math.isfinite(value) for value in named.values()):
        raise TypeError(f"the reward returned {result!r:.80}, not a finite number or a mapping of them")
    return {str(name): float(value) for name, value in named.items()}
