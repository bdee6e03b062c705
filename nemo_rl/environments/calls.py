"""One call of a user's function, in whichever process it runs."""

import inspect
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from nemo_rl.config.import_paths import import_function
from nemo_rl.environments.errors import CallFailed
from nemo_rl.environments.interfaces import step_batch

_instances: dict[str, Any] = {}  # this process's batched environments, by import path


@dataclass(frozen=True)
class FunctionCall:
    path: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    read: Callable[[Any], Any]  # checks the result
    expected_errors: tuple[type[Exception], ...] = ()  # these count as a result, not as a failure

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(import_function(self.path))

    def run(self) -> Any:
        try:
            return self.read(self._start())
        except (Exception, SystemExit) as error:
            return self._outcome_of(error)

    async def run_async(self) -> Any:
        try:
            return self.read(await self._start())
        except (Exception, SystemExit) as error:
            return self._outcome_of(error)

    def _start(self) -> Any:
        """Passes copies, since a group shares its messages and its row, and the function may change them."""
        return import_function(self.path)(*deepcopy(self.arguments), **deepcopy(self.options))

    def _outcome_of(self, error: BaseException) -> Any:
        return self.read(error) if isinstance(error, self.expected_errors) else CallFailed.of(error)


def run_all(calls: list[FunctionCall]) -> tuple[list[Any], float]:
    """Each call's result or `CallFailed`, and the seconds that they took together."""
    start, first = time.perf_counter(), calls[0]
    function: Any = import_function(first.path)
    if isinstance(function, type):
        try:
            if first.path not in _instances:
                wants_options = first.options or inspect.signature(function).parameters
                _instances[first.path] = function(deepcopy(first.options)) if wants_options else function()
            replies = step_batch(_instances[first.path], [deepcopy(call.arguments[0]) for call in calls])
            return list(map(first.read, replies)), time.perf_counter() - start
        except (Exception, SystemExit) as error:
            raise CallFailed.of(error) from None
    return [call.run() for call in calls], time.perf_counter() - start
