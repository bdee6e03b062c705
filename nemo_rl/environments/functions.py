"""Finding a user's function by its import path, and reading what it returns."""

import importlib
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.data.examples import is_message
from nemo_rl.environments.attempt import Reply
from nemo_rl.environments.errors import CallFailed


def scorer_path(config: EnvConfig) -> str:
    return config.step or config.reward or f"nemo_rl.environments.math.{config.math_verify_impl}"


@cache
def import_function(path: str) -> Callable[..., Any]:
    module, _, name = path.rpartition(":" if ":" in path else ".")
    folder = Path.cwd()
    if module.endswith(".py"):
        file = Path(module).expanduser().resolve(strict=True)
        folder, module = file.parent, file.stem
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    loaded = importlib.import_module(module)
    if ".py:" in path and Path(loaded.__file__ or "") != file:
        raise ImportError(f"another module is already called {module}, so rename the file")
    found = getattr(loaded, name)
    function: Callable[..., Any] = getattr(found, "__ray_actor_class__", found)  # NeMo-RL's are under @ray.remote
    return function


def checked_import(key: str, path: str) -> Callable[..., Any]:
    try:
        return import_function(path)
    except (Exception, SystemExit) as error:  # importing runs the user's code
        cause = f"It cannot be imported: {CallFailed.of(error)}."
        raise refuse(key, cause, "Write module.function, or path/to/file.py:function.") from None


def check_scorer(name: str, config: EnvConfig) -> None:
    role = "step" if config.step else "reward"
    function = checked_import(key := f"env.{name}.{role}", scorer_path(config))
    if config.step and inspect.isclass(function):
        if not callable(getattr(function, "step", None)):
            raise refuse(key, "The class has no method step.", "Define step(self, message_logs, metadata).")
        return
    try:
        inspect.signature(function).bind(None, **config.options)
    except TypeError as error:
        cause = f"It cannot be called with an attempt and env.{name}.options: {error}."
        raise refuse(key, cause, f"Define it as {role}(attempt, option=..., ...).") from None


def as_reply(result: Any) -> Reply:
    if not isinstance(result, Reply):
        raise TypeError(f"the step returned {result!r:.80}, not a Reply")
    if not isinstance(result.messages, list | tuple) or not all(map(is_message, result.messages)):
        raise TypeError(f"the reply's messages are {result.messages!r:.80}, not a list with a role and text in each")
    strings = result.stop_strings
    if isinstance(strings, str) or not all(isinstance(own, str) and own for own in strings or ()):
        raise TypeError(f"the reply's stop strings are {strings!r:.80}, not a list of texts")
    return replace(result, reward=as_components(result.reward))


def as_components(result: Any) -> dict[str, float]:
    """A lone number has the empty name."""
    named = result if isinstance(result, Mapping) else {"": result}
    if not named or not all(hasattr(value, "__float__") and math.isfinite(value) for value in named.values()):
        raise TypeError(f"the reward returned {result!r:.80}, not a finite number or a mapping of them")
    return {str(name): float(value) for name, value in named.items()}
