"""The server's background tasks. An exception in any of them ends the server, so that none goes unseen."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class Tasks:
    def __init__(self) -> None:
        self.end = asyncio.Event()
        self.failure: BaseException | None = None  # the first exception
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Tasks take their first steps in the order in which they were started."""
        self._running.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_done)
        return task

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.failure = self.failure or error
            self.end.set()
