"""Accepted requests and their results. A request that is sent again has the same id, and so is not run twice."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.server import limits
from nemo_rl.server.errors import ApiError, NotFound, TooManyRequests
from nemo_rl.server.tasks import Tasks

Json = dict[str, Any]
Result = bytes | Json  # the bytes are protobuf
Work = Callable[[], Awaitable[Result]]
_STOPPED = {"error": "The server has stopped. Once it is back, go on from a saved state.", "category": "server"}


class Futures:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._known: dict[tuple[str, str], tuple[bytes, asyncio.Future[Result]]] = {}  # by owner and request id
        self._sizes: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)  # each queue's unfinished requests

    def submit(
        self, owner: str, request_id: str, digest: bytes, size: int, queue: str, accept: Callable[[], Work]
    ) -> None:
        """`accept` is called only for a new request that there is room for, and may still refuse it."""
        if known := self._known.get(key := (owner, request_id)):
            if known[0] != digest:
                raise ApiError(f"Another request was accepted as {request_id}.", "Give each its own number.")
            return
        sizes = self._sizes[owner, queue]
        if len(sizes) >= limits.QUEUED_REQUESTS or sum(sizes.values()) + size > limits.QUEUED_BYTES:
            most = f"{limits.QUEUED_REQUESTS} requests or {limits.QUEUED_BYTES >> 20} MiB"
            raise TooManyRequests(f"This key's queue for {queue} is full, at {most}.", "Wait for earlier results.")
        work, loop = accept(), asyncio.get_running_loop()
        result: asyncio.Future[Result] = loop.create_future()
        self._known[key] = digest, result
        sizes[request_id] = size

        async def run() -> None:
            try:
                result.set_result(await work())
            except UserError as error:
                result.set_result({"error": str(error), "category": "user"})
            del sizes[request_id]
            loop.call_later(limits.IDLE_SECONDS, self._known.pop, key)

        self._tasks.start(run())

    async def result(self, owner: str, request_id: str, timeout: float) -> Result | None:
        if not (known := self._known.get((owner, request_id))):
            cause = f"This key has no request {request_id[:200]}: the server has restarted, or its result is too old."
            raise NotFound(cause, "Go on from a saved state, with a new ServiceClient.")
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(asyncio.shield(known[1]), timeout)
        return None

    def abandon(self) -> None:
        """Fails every unfinished request. Otherwise the SDK would poll for ever."""
        for _, result in self._known.values():
            if not result.done():
                result.set_result(_STOPPED)
