"""The driver's client for one engine."""

import asyncio
import itertools
from collections.abc import Coroutine
from functools import partial
from typing import Any

from nemo_rl.distributed.pickling import pickled
from nemo_rl.distributed.workers import RemoteWorker
from nemo_rl.errors import RunError, UserError, WorkerLost
from nemo_rl.generation.engine import Engine
from nemo_rl.records.sampling import Completion, Request


class EngineClient:
    """Sends the requests that are made at the same moment in one call, and collects their completions likewise."""

    def __init__(self, worker: RemoteWorker[Engine]) -> None:
        self.worker = worker
        self._request_ids = itertools.count()
        self._unsent: dict[int, Request] = {}
        self._cancelled: set[int] = set()
        self._futures: dict[int, asyncio.Future[Completion]] = {}
        self._sending: set[asyncio.Task[None]] = set()
        self._receiving: asyncio.Task[None] | None = None
        self._failure: RunError | UserError | None = None

    @property
    def is_up(self) -> bool:
        return not isinstance(self._failure, WorkerLost)

    @property
    def load(self) -> int:
        return len(self._futures)

    def generate(self, request: Request) -> asyncio.Future[Completion]:
        if self._failure:
            raise type(self._failure)(*self._failure.args)
        if not self._unsent:
            self._start(self._send())
        self._receiving = self._receiving or asyncio.create_task(self._receive())
        self._unsent[request_id := next(self._request_ids)] = request
        self._futures[request_id] = future = asyncio.get_running_loop().create_future()
        future.add_done_callback(partial(self._abort_if_cancelled, request_id))
        return future

    async def drain(self) -> None:
        if self._receiving:
            await asyncio.wait([self._receiving])

    def fail(self, error: RunError | UserError) -> None:
        self._failure = error
        futures, self._futures = self._futures, {}
        for future in (f for f in futures.values() if not f.cancelled()):
            future.set_exception(type(error)(*error.args))
        for task in filter(None, (*self._sending, self._receiving)):
            task.cancel()

    def _start(self, sending: Coroutine[Any, Any, None]) -> None:
        self._sending.add(task := asyncio.create_task(sending))
        task.add_done_callback(self._sending.discard)

    def _abort_if_cancelled(self, request_id: int, future: asyncio.Future[Completion]) -> None:
        """Frees the engine of a response that nobody awaits, unless the whole run is being cancelled."""
        if future.cancelled() and self._receiving and not self._receiving.cancelling():
            if not self._cancelled:
                self._start(self._abort())
            self._cancelled.add(request_id)

    async def _send(self) -> None:
        requests, self._unsent = self._unsent, {}
        try:
            await self.worker.call(Engine.submit, pickled(requests))
        except (RunError, UserError) as error:
            self.fail(error)

    async def _abort(self) -> None:
        request_ids, self._cancelled = self._cancelled, set()
        try:
            await self.worker.call(Engine.abort, request_ids)
        except (RunError, UserError) as error:
            self.fail(error)

    async def _receive(self) -> None:
        try:
            while self._futures:
                for request_id, completion in (await self.worker.call(Engine.collect)).items():
                    if not (future := self._futures.pop(request_id)).cancelled():
                        assert completion
                        future.set_result(completion)
        except (RunError, UserError) as error:
            self.fail(error)
        self._receiving = None
