"""Finding a reward function by its import path, and reading what it returns."""

import importlib
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.env import EnvConfig


def reward_path(config: EnvConfig) -> str:
    return config.reward or f"nemo_rl.environments.math.{config.math_verify_impl}"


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
    function: Callable[..., Any] = getattr(loaded, name)
    return function


def checked_function(name: str, config: EnvConfig) -> Callable[..., Any]:
    try:
        function = import_function(reward_path(config))
    except (Exception, SystemExit) as error:  # importing runs the user's code
        cause = f"It cannot be imported: {type(error).__name__}: {error}."
        raise refuse(f"env.{name}.reward", cause, "Write module.function, or path/to/file.py:function.") from None
    try:
        inspect.signature(function).bind(None, **config.options)
    except TypeError as error:
        cause = f"It cannot be called with an attempt and env.{name}.options: {error}."
        raise refuse(f"env.{name}.reward", cause, "Define it as reward(attempt, option=..., ...).") from None
    return function


def as_components(result: Any) -> dict[str, float]:
    """A lone number has the empty name."""
    named = result if isinstance(result, Mapping) else {"": result}
    if not named or not all(hasattr(value, "__float__") and math.isfinite(value) for value in named.values()):
        raise TypeError(f"the reward returned {result!r:.80}, not a finite number or a mapping of them")
    return {str(name): float(value) for name, value in named.items()}
