"""A sampling client: fixed weights, and its requests, which are batched while it has the engines."""

import asyncio
import time
from collections import deque

from nemo_rl.errors import UserError
from nemo_rl.policy.lora.pool_worker import PooledAdapter
from nemo_rl.server import limits
from nemo_rl.server.sampling_requests import SamplingRequest
from nemo_rl.server.scheduler import DeviceScheduler, SamplerWeights
from nemo_rl.server.tasks import Tasks


class ClientSampler:
    def __init__(self, owner: str, scheduler: DeviceScheduler, tasks: Tasks, weights: SamplerWeights) -> None:
        self._owner = owner
        self._scheduler = scheduler
        self._tasks = tasks
        self.weights = weights
        self.last_used = time.monotonic()
        self.is_retired = self._has_answered = False
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()  # each request's responses, and its admission
        self._running = 0  # responses
        self._changed = asyncio.Event()
        self._serving: asyncio.Task[None] | None = None

    async def sample(self, request: SamplingRequest) -> bytes:
        self.last_used = time.monotonic()
        self._waiting.append((len(request.requests), admission := asyncio.get_running_loop().create_future()))
        self._changed.set()
        self._serving = self._serving or self._tasks.start(self._serve())
        await admission
        response = await request.run(self._scheduler.engines)
        self._running -= len(request.requests)
        self._has_answered = True
        self._changed.set()
        return response

    def retire(self, snapshot: PooledAdapter) -> None:
        """Drops the sampler's weights, once the requests that were accepted are answered."""

        async def drop() -> None:
            if self._serving:
                await self._serving
            await self._scheduler.pool.drop(snapshot)

        self.is_retired = True
        self._tasks.start(drop())

    def refuse_waiting(self, message: str) -> None:
        while self._waiting:
            self._waiting.popleft()[1].set_exception(UserError(message))

    async def _serve(self) -> None:
        while self._waiting:
            try:
                async with self._scheduler.for_sampling(self._owner, self.weights):
                    await self._admit_requests()
            except UserError as error:
                self.refuse_waiting(*error.args)
        self._serving = None

    async def _admit_requests(self) -> None:
        """A batch comes as many requests, so late ones may join: if other clients wait, only until the first answer."""
        self._has_answered = False
        while True:
            self._changed.clear()
            may_join = not (self._has_answered and self._scheduler.is_contended)
            while may_join and self._waiting and self._running + self._waiting[0][0] <= limits.SAMPLES_AT_ONCE:
                size, admission = self._waiting.popleft()
                self._running += size
                admission.set_result(None)
            if not self._running:
                return
            await self._changed.wait()
