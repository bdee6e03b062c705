"""A sampling client: fixed weights, and its requests, which share a turn on the engines."""

import asyncio
import time
from collections import deque

from nemo_rl.errors import UserError
from nemo_rl.policy.lora.pool_worker import Pooled
from nemo_rl.server import limits
from nemo_rl.server.devices import Devices, Weights
from nemo_rl.server.draws import Draw
from nemo_rl.server.tasks import Tasks


class Sampler:
    def __init__(self, owner: str, devices: Devices, tasks: Tasks, weights: Weights, path: str | None = None) -> None:
        self._owner, self._devices, self._tasks, self._weights = owner, devices, tasks, weights
        self.path, self.last_used, self.is_retired = path, time.monotonic(), False
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._running, self._has_answered, self._changed = 0, False, asyncio.Event()
        self._serving: asyncio.Task[None] | None = None

    async def sample(self, draw: Draw) -> bytes:
        self.last_used, admission = time.monotonic(), asyncio.get_running_loop().create_future()
        self._waiting.append((len(draw.requests), admission))
        self._changed.set()
        self._serving = self._serving or self._tasks.start(self._serve())
        await admission
        answer = await draw.run(self._devices.engines)
        self._running, self._has_answered = self._running - len(draw.requests), True
        self._changed.set()
        return answer

    def retire(self, snapshot: Pooled) -> None:
        """Its weights go, once the requests that were accepted are answered."""

        async def drop() -> None:
            if self._serving:
                await self._serving
            await self._devices.pool.drop(snapshot)

        self.is_retired = True
        self._tasks.start(drop())

    def refuse_waiting(self, message: str) -> None:
        while self._waiting:
            self._waiting.popleft()[1].set_exception(UserError(message))

    async def _serve(self) -> None:
        while self._waiting:
            try:
                async with self._devices.for_sampling(self._owner, self._weights):
                    await self._use_turn()
            except UserError as error:
                self.refuse_waiting(*error.args)
        self._serving = None

    async def _use_turn(self) -> None:
        """A batch comes as many requests, so late ones may join. If others wait, that ends with the first answer."""
        self._has_answered = False
        while True:
            self._changed.clear()
            may_join = not (self._has_answered and self._devices.is_contested)
            while may_join and self._waiting and self._running + self._waiting[0][0] <= limits.SAMPLES_AT_ONCE:
                size, admission = self._waiting.popleft()
                self._running += size
                admission.set_result(None)
            if not self._running:
                return
            await self._changed.wait()
