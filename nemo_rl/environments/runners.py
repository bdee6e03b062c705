"""Calling a user's function so that it can be abandoned: in a process if it is plain, on a thread if it is async."""

import asyncio
import ctypes
import multiprocessing.resource_tracker
import os
import signal
import threading
from collections import deque
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any, Protocol

from nemo_rl.config.import_paths import import_function
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.calls import FunctionCall, run_all
from nemo_rl.environments.errors import CallFailed

_PR_SET_PDEATHSIG = 1
_MAX_BATCH, _BATCH_SECONDS = 64, 0.05
_Waiting = tuple[FunctionCall, asyncio.Future[Any]]


class Runner(Protocol):
    async def call(self, call: FunctionCall) -> Any:
        """The call's result, or its `CallFailed`."""

    def close(self) -> None: ...


class _Process:
    """A worker process in a pool of its own, so that if it hangs or dies, busy or idle, no other is affected."""

    def __init__(self, config: EnvConfig, start_seconds: float) -> None:
        self._config, self._start_seconds = config, start_seconds
        self._pool: ProcessPoolExecutor | None = None

    async def run(self, calls: list[FunctionCall]) -> tuple[list[Any], float]:
        try:
            pool = self._pool if self._pool and self._child.is_alive() else await self._start()
            return await asyncio.wait_for(asyncio.wrap_future(pool.submit(run_all, calls)), self._config.timeout_s)
        except TimeoutError:
            cause = f"no answer within {self._config.timeout_s:g} s"
        except BrokenProcessPool:
            cause = "its process ended"
        self.close()
        raise CallFailed(cause)

    async def _start(self) -> ProcessPoolExecutor:
        self.close()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGUSR1})
        multiprocessing.resource_tracker.ensure_running()  # it inherits the mask, and so outlives a signal to the group
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        earlier = set(multiprocessing.active_children())
        self._pool = pool = ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), _die_with_driver, (os.getpid(),)
        )
        ready = pool.submit(_prepare, self._config)
        (self._child,) = set(multiprocessing.active_children()) - earlier
        await asyncio.wait_for(asyncio.wrap_future(ready), self._start_seconds)
        return pool

    def close(self) -> None:
        if self._pool:
            self._child.kill()
            self._pool.shutdown(wait=False)
            self._pool = None


def _die_with_driver(driver: int) -> None:
    os.setpgrp()  # a signal to the run's process group asks the driver to finish its step
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != driver:  # it was killed while this process started
        os._exit(1)


def _prepare(config: EnvConfig) -> None:
    """Imports happen here, so that they do not count against the first call's time."""
    rewards = [entry for entry in config.reward_entries().values() if not entry.is_model]
    for path in filter(None, [config.step, *config.tools, *(reward.function for reward in rewards)]):
        import_function(path)
    if any(reward.is_math_grader for reward in rewards):
        import math_verify  # noqa: F401


class ProcessRunner:
    """Runs plain functions in processes. Quick calls go in batches, as a message costs more than most rewards."""

    def __init__(self, config: EnvConfig, start_seconds: float) -> None:
        self._processes = [_Process(config, start_seconds) for _ in range(config.num_workers)]
        self._idle = self._processes[::-1]
        self._batch_size = 1
        self._waiting: deque[_Waiting] = deque()
        self._tasks: dict[_Process, asyncio.Task[None]] = {}  # asyncio keeps only weak references to them

    async def call(self, call: FunctionCall) -> Any:
        self._waiting.append((call, answer := asyncio.get_running_loop().create_future()))
        if self._idle:
            process = self._idle.pop()
            self._tasks[process] = asyncio.create_task(self._serve(process))
        return await answer

    async def _serve(self, process: _Process) -> None:
        while self._waiting:
            batch = [self._waiting.popleft() for _ in range(min(self._batch_size, len(self._waiting)))]
            await self._send(process, batch)
        self._idle.append(process)

    async def _send(self, process: _Process, batch: list[_Waiting]) -> None:
        if not (batch := [(call, answer) for call, answer in batch if not answer.cancelled()]):
            return
        try:
            outcomes, seconds = await process.run([call for call, _ in batch])
            most = 1 if any(isinstance(outcome, CallFailed) for outcome in outcomes) else _MAX_BATCH
            self._batch_size = max(1, min(most, int(len(batch) * _BATCH_SECONDS / (seconds + 1e-6))))
        except Exception as error:  # pickle's errors too
            outcomes = [error if isinstance(error, CallFailed) else CallFailed.of(error)]
            self._batch_size = 1
            if len(batch) > 1:  # send them one by one, to find the call that failed
                for waiting in batch:
                    await self._send(process, [waiting])
                return
        for (_, answer), outcome in zip(batch, outcomes, strict=True):
            if not answer.cancelled():
                answer.set_result(outcome)

    def close(self) -> None:
        for process in self._processes:
            process.close()


class TaskRunner:
    """Runs async functions on a separate event loop, so that one that blocks cannot stall the driver's."""

    def __init__(self, config: EnvConfig) -> None:
        self._timeout = config.timeout_s
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    async def call(self, call: FunctionCall) -> Any:
        try:
            async with asyncio.timeout(self._timeout):
                return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call.run_async(), self._loop))
        except TimeoutError:
            return CallFailed(f"no answer within {self._timeout:g} s")

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)


class InlineRunner:
    """Runs calls in the driver with no time limit, for `cluster.in_process`, so that a debugger can stop in them."""

    async def call(self, call: FunctionCall) -> Any:
        try:
            return await call.run_async() if call.is_async else run_all([call])[0][0]
        except CallFailed as error:
            return error

    def close(self) -> None:
        pass
