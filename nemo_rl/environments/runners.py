"""Calling a reward function so that it can be abandoned: in a process if it is plain, on a thread if it is async."""

import asyncio
import ctypes
import multiprocessing
import signal
import threading
import time
from collections import deque
from typing import Any

from pebble import ProcessPool

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.attempt import Attempt
from nemo_rl.environments.functions import as_components, import_function, reward_path

_PR_SET_PDEATHSIG = 1
_MOST_TOGETHER, _SECONDS_TOGETHER = 64, 0.05
_Call = tuple[Attempt, asyncio.Future[Any]]


class CallFailed(Exception):
    """Carries only text, since a user's exception may not survive pickling."""


class ProcessRunner:
    """Quick calls travel together, since a message to a process costs the driver more than most rewards take."""

    def __init__(self, config: EnvConfig) -> None:
        self._config, self._together = config, 1
        self._waiting: deque[_Call] = deque()
        self._lanes: set[asyncio.Task[None]] = set()
        context: Any = multiprocessing.get_context("spawn")
        self._pool = ProcessPool(config.num_workers, initializer=_prepare, initargs=(config,), context=context)

    async def call(self, attempt: Attempt) -> dict[str, float]:
        self._waiting.append((attempt, answer := asyncio.get_running_loop().create_future()))
        self._lanes = {lane for lane in self._lanes if not lane.done()}
        if len(self._lanes) < 2 * self._config.num_workers:
            self._lanes.add(asyncio.create_task(self._serve()))
        result: dict[str, float] = await answer
        return result

    async def _serve(self) -> None:
        while self._waiting:
            calls = [self._waiting.popleft() for _ in range(min(self._together, len(self._waiting)))]
            await self._send([call for call in calls if not call[1].cancelled()])

    async def _send(self, calls: list[_Call]) -> None:
        arguments = [reward_path(self._config), [attempt for attempt, _ in calls], self._config.options]
        try:
            sent = self._pool.schedule(_call_each, arguments, timeout=self._config.timeout_s)
            outcomes, seconds = await asyncio.wrap_future(sent)
            self._together = max(1, min(_MOST_TOGETHER, int(len(calls) * _SECONDS_TOGETHER / (seconds + 1e-6))))
        except Exception as error:  # it timed out, or the process died; each caller gets its own verdict
            outcomes, self._together = [error], 1
            if len(calls) != 1:
                await asyncio.gather(*(self._send([call]) for call in calls))
                return
        for (_, answer), outcome in zip(calls, outcomes, strict=True):
            if not answer.cancelled():
                (answer.set_exception if isinstance(outcome, Exception) else answer.set_result)(outcome)

    def close(self) -> None:
        self._pool.stop()
        self._pool.join(10)


def _prepare(config: EnvConfig) -> None:
    """Imports happen here, so that they do not count against the first call's time."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    import_function(reward_path(config))
    if config.reward is None:
        import math_verify  # noqa: F401


def _call_each(path: str, attempts: list[Attempt], options: dict[str, Any]) -> tuple[list[Any], float]:
    outcomes: list[Any] = []
    function, start = import_function(path), time.perf_counter()
    for attempt in attempts:
        try:
            outcomes.append(as_components(function(attempt, **options)))
        except Exception as error:
            outcomes.append(CallFailed(f"{type(error).__name__}: {error}"))
    return outcomes, time.perf_counter() - start


class TaskRunner:
    """The function has an event loop of its own, so one that blocks cannot stall the driver's."""

    def __init__(self, config: EnvConfig) -> None:
        self._config, self._function = config, import_function(reward_path(config))
        self._slots = asyncio.Semaphore(config.num_workers)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    async def call(self, attempt: Attempt) -> dict[str, float]:
        async with self._slots, asyncio.timeout(self._config.timeout_s):
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._call(attempt), self._loop))

    async def _call(self, attempt: Attempt) -> dict[str, float]:
        try:
            return as_components(await self._function(attempt, **self._config.options))
        except (Exception, SystemExit) as error:
            raise CallFailed(f"{type(error).__name__}: {error}") from None

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
