"""The workers that run one environment's agents, as the driver sees them."""

import asyncio
import itertools
import math
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from nemo_rl.agents import messages
from nemo_rl.agents.endpoint.server import Endpoint
from nemo_rl.agents.messages import GRACE_SECONDS, LENGTH, Outcome, Setup, encoded
from nemo_rl.agents.task import Task
from nemo_rl.environments.errors import CallFailed
from nemo_rl.errors import RunError

_MAIN = "import sys; sys.path[:] = sys.argv[3:]; from nemo_rl.agents.reaper import main; main(*map(int, sys.argv[1:3]))"
_BUSY = 64  # episodes in each worker before another starts


class WorkerEnded(Exception):
    """The process ended under several episodes, and any one of them may be the cause."""


class AgentWorker:
    def __init__(self, setup: Setup, variables: dict[str, str], room: float, start_seconds: float) -> None:
        self.room = room  # for episodes
        self.load = 0
        self.takes_more = True
        self.is_at_breakpoint = False
        self._numbers = itertools.count()
        self._outcomes: dict[int, asyncio.Future[Outcome]] = {}
        self._ready = asyncio.Event()
        self._start_failure: CallFailed | None = None
        self._start_seconds = start_seconds
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _MAIN, str(os.getpid()), str(theirs.fileno()), *sys.path],
                stdin=None if setup.is_debugged else subprocess.DEVNULL,
                env=variables,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # a signal to the run's process group asks the driver to finish its step
            )
        self.listening = asyncio.create_task(self._listen(ours, setup))

    async def ready(self, key: str) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._ready.wait(), self._start_seconds)
        late = None if self._ready.is_set() else f"no answer within {self._start_seconds:g} s"
        if cause := self._start_failure or late:
            raise RunError(f"{key} could not be imported in a process of its own: {cause}")

    async def run(self, task: Task, endpoint: Endpoint) -> Outcome:
        """If this is cancelled, the agent is stopped."""
        if self.listening.done():
            raise WorkerEnded
        number, loop = next(self._numbers), asyncio.get_running_loop()
        self._outcomes[number] = outcome = loop.create_future()
        self._writer.write(encoded(messages.Start(number, task, endpoint)))
        try:
            return await outcome
        except asyncio.CancelledError:
            if number in self._outcomes:
                self._writer.write(encoded(messages.Stop(number)))
                loop.call_later(2 * GRACE_SECONDS, self._retire_if_running, number)
            raise

    def release(self) -> None:
        self.load -= 1
        self._end_if_unused()

    def end(self) -> None:
        self.takes_more = False
        self._process.terminate()

    def _retire_if_running(self, number: int) -> None:
        """A thread cannot be killed. Its process is, once the other episodes in it have ended."""
        if number in self._outcomes:
            self.takes_more = False
            self._end_if_unused()

    def _end_if_unused(self) -> None:
        if not self.load and (not self.takes_more or self.room < math.inf):
            self.end()

    async def _listen(self, connection: socket.socket, setup: Setup) -> None:
        reader, self._writer = await asyncio.open_connection(sock=connection)
        self._writer.write(encoded(setup))
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
                    self._take(pickle.loads(await reader.readexactly(length)))
        finally:
            self.takes_more = False
            self._writer.close()
        while (status := self._process.poll()) is None:
            await asyncio.sleep(0.01)
        failure = CallFailed(f"its process ended with status {status}")
        if not self._ready.is_set():
            self._take(failure)
        outcomes, self._outcomes = self._outcomes, {}
        for outcome in (outcome for outcome in outcomes.values() if not outcome.done()):
            outcome.set_result(failure) if len(outcomes) == 1 else outcome.set_exception(WorkerEnded())

    def _take(self, message: object) -> None:
        match message:
            case messages.Ended(number, result):
                if not (outcome := self._outcomes.pop(number)).done():
                    outcome.set_result(result)
            case messages.AtBreakpoint():
                self.is_at_breakpoint = True
            case messages.QuitDebugger():
                raise KeyboardInterrupt
            case _:
                self._start_failure = message if isinstance(message, CallFailed) else None
                self._ready.set()


class AgentWorkers:
    def __init__(self, start_worker: Callable[[float], AgentWorker], size: int) -> None:
        self._start_worker, self._size = start_worker, size
        self._workers: list[AgentWorker] = []

    @contextmanager
    def worker(self, room: float) -> Iterator[AgentWorker]:
        """A worker for one more episode. One with little `room` ends when it is empty."""
        self._workers = [worker for worker in self._workers if not worker.listening.done()]
        alike = [worker for worker in self._workers if worker.takes_more and worker.room == room and worker.load < room]
        worker = min(alike, key=lambda worker: worker.load, default=None)
        if not worker or (worker.load >= _BUSY and len(alike) < self._size):
            self._workers.append(worker := self._start_worker(room))
        worker.load += 1
        try:
            yield worker
        finally:
            worker.release()

    async def close(self) -> None:
        for worker in self._workers:
            worker.end()
        await asyncio.gather(*(worker.listening for worker in self._workers), return_exceptions=True)
