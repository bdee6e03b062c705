"""Blocking work beside a worker's event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future


def in_thread[*Args, R](work: Callable[[*Args], R], *args: *Args) -> asyncio.Future[R]:
    """Starts at once. A pool could queue work behind its own peer, and would keep the process from exiting."""
    future = Future[R]()

    def run() -> None:
        try:
            future.set_result(work(*args))
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)
