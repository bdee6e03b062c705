"""The driver's client for one engine."""

import asyncio
import itertools

from nemo_rl.distributed.pickling import pickled
from nemo_rl.distributed.workers import RemoteWorker
from nemo_rl.errors import RunError, UserError, WorkerLost
from nemo_rl.generation.engine import Engine
from nemo_rl.records.sampling import Completion, Request


class EngineClient:
    """Requests that are made at the same moment travel together, and so do their answers."""

    def __init__(self, worker: RemoteWorker[Engine]) -> None:
        self.worker, self._tickets = worker, itertools.count()
        self._unsent: dict[int, Request] = {}
        self._answers: dict[int, asyncio.Future[Completion]] = {}
        self._sending: set[asyncio.Task[None]] = set()
        self._receiving: asyncio.Task[None] | None = None
        self._fault: RunError | UserError | None = None

    @property
    def is_up(self) -> bool:
        return not isinstance(self._fault, WorkerLost)

    @property
    def load(self) -> int:
        return len(self._answers)

    def ask(self, request: Request) -> asyncio.Future[Completion]:
        if self._fault:
            raise type(self._fault)(*self._fault.args)
        if not self._unsent:
            self._sending.add(task := asyncio.create_task(self._send()))
            task.add_done_callback(self._sending.discard)
        self._receiving = self._receiving or asyncio.create_task(self._receive())
        ticket = next(self._tickets)
        self._unsent[ticket], self._answers[ticket] = request, asyncio.get_running_loop().create_future()
        return self._answers[ticket]

    async def drain(self) -> None:
        if self._receiving:
            await asyncio.wait([self._receiving])

    def fail(self, error: RunError | UserError) -> None:
        answers, self._answers, self._fault = self._answers, {}, error
        for answer in (own for own in answers.values() if not own.cancelled()):
            answer.set_exception(type(error)(*error.args))
        for task in filter(None, (*self._sending, self._receiving)):
            task.cancel()

    async def _send(self) -> None:
        requests, self._unsent = self._unsent, {}
        try:
            await self.worker.call(Engine.submit, pickled(requests))
        except (RunError, UserError) as error:
            self.fail(error)

    async def _receive(self) -> None:
        try:
            while self._answers:
                for ticket, completion in (await self.worker.call(Engine.collect)).items():
                    if not (answer := self._answers.pop(ticket)).cancelled():
                        answer.set_result(completion)
        except (RunError, UserError) as error:
            self.fail(error)
        self._receiving = None
