"""Accepted requests and their results. A request's id follows from its place in its client's sequence, so one that is
sent again finds its first copy here, and is not run twice."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.server import limits
from nemo_rl.server.refusals import Busy, NotFound, Refusal
from nemo_rl.server.tasks import Tasks

Answer = bytes | dict[str, Any]  # protobuf, or JSON
Work = Callable[[], Awaitable[Answer]]
_STOPPED = {"error": "The server has stopped. Once it is back, go on from a saved state.", "category": "server"}


@dataclass(frozen=True)
class Ticket:
    owner: str
    request_id: str
    digest: bytes  # of what is asked
    size: int


class Futures:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._known: dict[tuple[str, str], tuple[bytes, asyncio.Future[Answer]]] = {}
        self._requests, self._bytes = Counter[tuple[str, str]](), Counter[tuple[str, str]]()

    def submit(self, ticket: Ticket, queue: str, accept: Callable[[], Work]) -> None:
        """`accept` is called only for a new request that there is room for, and may still refuse it."""
        if known := self._known.get(key := (ticket.owner, ticket.request_id)):
            if known[0] != ticket.digest:
                raise Refusal(f"Another request was accepted as {ticket.request_id}.", "Give each its own number.")
            return
        line = ticket.owner, queue
        if self._requests[line] >= limits.QUEUED_REQUESTS or self._bytes[line] + ticket.size > limits.QUEUED_BYTES:
            most = f"{limits.QUEUED_REQUESTS} requests or {limits.QUEUED_BYTES >> 20} MiB"
            raise Busy(f"This key's queue for {queue} is full, at {most}.", "Wait for earlier results.")
        work, loop = accept(), asyncio.get_running_loop()
        result: asyncio.Future[Answer] = loop.create_future()
        self._known[key] = ticket.digest, result
        self._requests[line] += 1
        self._bytes[line] += ticket.size

        async def run() -> None:
            try:
                result.set_result(await work())
            except UserError as error:
                result.set_result({"error": str(error), "category": "user"})
            self._requests[line] -= 1
            self._bytes[line] -= ticket.size
            loop.call_later(limits.IDLE_SECONDS, self._known.pop, key)

        self._tasks.start(run())

    async def result(self, owner: str, request_id: str, patience: float) -> Answer | None:
        if not (known := self._known.get((owner, request_id))):
            cause = f"This key has no request {request_id[:200]}: the server has restarted, or its result is too old."
            raise NotFound(cause, "Go on from a saved state, with a new ServiceClient.")
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(asyncio.shield(known[1]), patience)
        return None

    def abandon(self) -> None:
        """Otherwise the SDK would ask for ever."""
        for _, result in self._known.values():
            if not result.done():
                result.set_result(_STOPPED)
