"""Calls in this process, where `breakpoint()` works, with the run's time limit until a debugger has stopped in one."""

import asyncio
import signal
import sys
from typing import Any

from nemo_rl.environments.calls import FunctionCall
from nemo_rl.environments.errors import CallFailed
from nemo_rl.environments.runners import InlineRunner


class _OutOfTime(BaseException):
    """Not an `Exception`, which the user's code might catch."""


class Debugger:
    """Notices the first `breakpoint()`."""

    def __init__(self) -> None:
        self.has_stopped = False
        sys.addaudithook(self._hear)

    def _hear(self, event: str, arguments: Any) -> None:
        if event == "builtins.breakpoint":
            self.has_stopped = True
            signal.setitimer(signal.ITIMER_REAL, 0)


class TimedRunner(InlineRunner):
    def __init__(self, seconds: float, debugger: Debugger) -> None:
        self._seconds = seconds
        self._debugger = debugger

    async def call(self, call: FunctionCall) -> Any:
        try:
            return await (self._as_a_task(call) if call.is_async else self._with_an_alarm(call))
        except _OutOfTime:
            return CallFailed(f"no answer within {self._seconds:g} s")

    async def _as_a_task(self, call: FunctionCall) -> Any:
        task = asyncio.create_task(call.run_async())
        await asyncio.wait([task], timeout=self._seconds)
        if not (task.done() or self._debugger.has_stopped):
            task.cancel()
            raise _OutOfTime
        return await task

    async def _with_an_alarm(self, call: FunctionCall) -> Any:
        earlier = signal.signal(signal.SIGALRM, _interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0 if self._debugger.has_stopped else self._seconds)
        try:
            return await super().call(call)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, earlier)


def _interrupt(*_: Any) -> None:
    raise _OutOfTime
