"""Checking that a user's function can be imported and called."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from nemo_rl.config import Config
from nemo_rl.config.import_paths import import_function
from nemo_rl.config.problems import Problem, RecipeError, refuse
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.errors import CallFailed
from nemo_rl.errors import closest, did_you_mean

_EXTRAS = {"openenv": "Run `uv sync --extra openenv`."}


class ImportFailed(RecipeError):
    def __init__(self, key: str, path: str, error: BaseException) -> None:
        self.failure = CallFailed.of(error)
        self.missing_package = _missing_package(path, error)  # which the function's own module imports
        remedy = "Write module.function, or path/to/file.py:function."
        if self.missing_package:
            remedy = _EXTRAS.get(self.missing_package, f"Install the package that has {self.missing_package}.")
        elif isinstance(error, AttributeError) and error.name == re.split("[.:]", path)[-1]:
            remedy = did_you_mean(closest(str(error.name), dir(error.obj)), remedy)
        elif self.failure.traceback and not isinstance(error, FileNotFoundError | ImportError):
            remedy = "Mend that line."
        super().__init__([Problem(key, f"It cannot be imported: {self.failure}.", remedy)])

    def with_its_traceback(self) -> RecipeError:
        (problem,) = self.problems
        lines = [problem.cause, *self.failure.traceback.splitlines()]
        return RecipeError([replace(problem, cause="\n  ".join(lines))])


def _missing_package(path: str, error: BaseException) -> str | None:
    name = error.name if isinstance(error, ModuleNotFoundError) else None
    return name if name and "." not in name and (".py:" in path or name != re.split("[.:]", path)[0]) else None


def checked_import(key: str, path: str) -> Callable[..., Any]:
    try:
        function = import_function(path)
    except (Exception, SystemExit) as error:  # importing runs the user's code
        raise ImportFailed(key, path, error) from None
    if not callable(function):
        raise refuse(key, f"It is a {type(function).__name__}, not a function.", "Name a function.")
    return function


def check_step(name: str, config: EnvConfig) -> None:
    if not config.step:
        return
    function = checked_import(key := f"env.{name}.step", config.step)
    if not inspect.isclass(function):
        check_function(key, config.step, "attempt", config.options)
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
