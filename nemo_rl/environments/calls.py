"""One call of a user's function, in whichever process it runs."""

import inspect
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from itertools import groupby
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
        return _is_async(self.path)

    def run(self) -> Any:
        try:
            call = self.with_own_copies()
            return call.read(import_function(self.path)(*call.arguments, **call.options))
        except (Exception, SystemExit) as error:
            return self._outcome_of(error)

    async def run_async(self) -> Any:
        try:
            call = self.with_own_copies()
            return call.read(await import_function(self.path)(*call.arguments, **call.options))
        except (Exception, SystemExit) as error:
            return self._outcome_of(error)

    def with_own_copies(self) -> "FunctionCall":
        """A group shares its messages and its row, and the function may change them."""
        return FunctionCall(self.path, deepcopy(self.arguments), deepcopy(self.options), self.read)

    def _outcome_of(self, error: BaseException) -> Any:
        return self.read(error) if isinstance(error, self.expected_errors) else CallFailed.of(error)


@cache
def _is_async(path: str) -> bool:
    function = import_function(path)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def run_all(calls: list[FunctionCall]) -> tuple[list[Any], float]:
    """Each call's result or `CallFailed`, and the seconds that they took together."""
    start = time.perf_counter()
    outcomes: list[Any] = []
    for path, adjacent in groupby(calls, lambda call: call.path):
        same = list(adjacent)
        outcomes += _step_together(same) if isinstance(import_function(path), type) else [call.run() for call in same]
    return outcomes, time.perf_counter() - start


def _step_together(calls: list[FunctionCall]) -> list[Any]:
    first = calls[0]
    try:
        if first.path not in _instances:
            create = import_function(first.path)
            wants_options = first.options or inspect.signature(create).parameters
            _instances[first.path] = create(deepcopy(first.options)) if wants_options else create()
        replies = step_batch(_instances[first.path], [deepcopy(call.arguments[0]) for call in calls])
        return list(map(first.read, replies))
    except (Exception, SystemExit) as error:
        raise CallFailed.of(error) from None
