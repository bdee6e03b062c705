"""Calling a reward function so that it can be abandoned: in a process if it is plain, on a thread if it is async."""

import asyncio
import ctypes
import multiprocessing
import signal
import threading
from concurrent.futures import Future
from typing import Any

from pebble import ProcessPool

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.attempt import Attempt
from nemo_rl.environments.functions import as_components, import_function, reward_path

_PR_SET_PDEATHSIG = 1


class CallFailed(Exception):
    """Carries only text, since a user's exception may not survive pickling."""


class ProcessRunner:
    def __init__(self, config: EnvConfig) -> None:
        self._config = config
        context: Any = multiprocessing.get_context("spawn")
        self._pool = ProcessPool(config.num_workers, initializer=_prepare, initargs=(config,), context=context)

    async def call(self, attempt: Attempt) -> dict[str, float]:
        arguments = [reward_path(self._config), attempt, self._config.options]
        future: Future[dict[str, float]] = self._pool.schedule(_call, arguments, timeout=self._config.timeout_s)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        self._pool.stop()
        self._pool.join(10)


def _prepare(config: EnvConfig) -> None:
    """Imports happen here, so that they do not count against the first call's time."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    import_function(reward_path(config))
    if config.reward is None:
        import math_verify  # noqa: F401


def _call(path: str, attempt: Attempt, options: dict[str, Any]) -> dict[str, float]:
    try:
        return as_components(import_function(path)(attempt, **options))
    except Exception as error:
        raise CallFailed(f"{type(error).__name__}: {error}") from None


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
