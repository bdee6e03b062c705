"""Starting workers, and noticing when one dies or hangs, busy or idle."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import time
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.distributed.in_process import LocalWorker
from nemo_rl.distributed.placement import Device
from nemo_rl.distributed.stacks import report_stacks
from nemo_rl.distributed.workers import RemoteWorker, log_of, start_process
from nemo_rl.errors import RunError, WorkerLost

logger = logging.getLogger(__name__)

_ECHO_SECONDS = 2  # `timeout` and `uv run` pass on a signal that has already come through the process group


class Supervisor:
    """A worker's failure ends the work, unless its owner has put another `on_failure` in place."""

    def __init__(self, log_folder: Path, cluster: ClusterConfig) -> None:
        self.log_folder, self.timeout = log_folder.resolve(), cluster.timeout_s
        self.heartbeat_timeout = cluster.heartbeat_timeout_s
        self._in_process = cluster.in_process
        self._watchers: dict[RemoteWorker, list[asyncio.Task[None]]] = {}
        self._report: asyncio.Task[str] | None = None
        self.rescue: Callable[[], Awaitable[None]] | None = None  # runs after any failure, while the workers are up
        self._interrupted = math.inf

    def spawn(self, name: str, devices: Sequence[Device], peers: int, env_vars: Mapping[str, str]) -> RemoteWorker:
        """A process that sees `devices`, which are on one node. It shares that node's cores among `peers`."""
        if self._in_process:
            os.environ.update(env_vars)
            worker: RemoteWorker[Any] = LocalWorker(name, devices[0], log_of(name, self.log_folder))
        else:
            worker = start_process(name, devices, peers, env_vars, self.log_folder, self.timeout)
        worker.on_failure, worker.describe_hang = self.fail, self._describe_hang
        checks = worker.watch, lambda: worker.check_heartbeats(self.heartbeat_timeout)
        self._watchers[worker] = [asyncio.create_task(_until_it_fails(check)) for check in checks]
        return worker

    async def end(self, ended: Iterable[RemoteWorker]) -> None:
        ended = list(ended)
        await asyncio.gather(*(worker.end() for worker in ended))
        for watcher in (watcher for worker in ended for watcher in self._watchers.pop(worker, ())):
            watcher.cancel()

    async def end_all_but(self, kept: Container[RemoteWorker]) -> None:
        await self.end(worker for worker in self._watchers if worker not in kept)

    def fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_result(error)

    async def ping_all(self) -> None:
        """Asks every worker for a sign of life, so that every death has been noticed afterwards."""
        await asyncio.gather(*(worker.call_stack() for worker in list(self._watchers) if not worker.failure))

    def run[Result](self, work: Callable[[], Awaitable[Result]]) -> Result:
        """Runs `supervise` on a new event loop, which neither Ctrl-C nor `sys.exit` stops before the rescue."""
        with asyncio.Runner() as runner:
            loop = runner.get_loop()
            task = loop.create_task(self.supervise(work))
            if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as in a script's background job
                loop.call_soon(loop.add_signal_handler, signal.SIGINT, self._interrupt)
            while not task.done():
                try:
                    loop.run_until_complete(task)
                except (KeyboardInterrupt, SystemExit) as error:  # asyncio lets these two out of any task
                    self.fail(error)
            return task.result()

    def _interrupt(self) -> None:
        self.fail(KeyboardInterrupt())
        if not self.rescue or time.monotonic() > self._interrupted + _ECHO_SECONDS:
            self._ending = asyncio.create_task(self.end(self._watchers))
        elif self._interrupted == math.inf:
            self._interrupted = time.monotonic()
            logger.info("Interrupted: the run saves its last finished step and exits. Ctrl-C again exits at once.")

    async def supervise[Result](self, work: Callable[[], Awaitable[Result]]) -> Result:
        self._failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        task: asyncio.Future[Any] = asyncio.ensure_future(work())
        try:
            await asyncio.wait([task, self._failure], return_when=asyncio.FIRST_COMPLETED)
            if not self._failure.done() and isinstance(task.exception(), RunError):
                await self.ping_all()  # a collective fails when a peer dies; the death is the better explanation
            if self._failure.done():
                raise self._failure.result()
            return task.result()
        except BaseException as error:
            task.cancel()
            if isinstance(error, WorkerLost):
                await self.end(self._watchers)  # the run may start again on these devices
            if self.rescue:
                await asyncio.wait([task])
                await self.rescue()
            raise
        finally:
            pending = [task, *chain.from_iterable(self._watchers.values())]
            for unfinished in pending:
                unfinished.cancel()
            await asyncio.gather(*pending, return_exceptions=True)

    async def _describe_hang(self) -> str:
        """Ranks time out together, and share one report."""
        if self._report is None or self._report.done():
            self._report = asyncio.create_task(report_stacks(list(self._watchers), self.log_folder / "stacks.txt"))
        return await asyncio.shield(self._report)


async def uninterrupted[Result](work: Awaitable[Result]) -> Result:
    """A cancellation waits until the work is done, and reaches the caller at its next `await`."""
    task, caller = asyncio.ensure_future(work), asyncio.current_task()
    assert caller
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        await task
        caller.cancel()
    return task.result()


async def _until_it_fails(check: Callable[[], Awaitable[None]]) -> None:
    with contextlib.suppress(RunError):  # the worker has told its owner
        await check()
