"""The generation worker group, as the driver sees it."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import batched

from nemo_rl.distributed.placement import Device
from nemo_rl.distributed.supervisor import Supervisor
from nemo_rl.distributed.workers import RemoteWorker, call_all
from nemo_rl.errors import WorkerLost
from nemo_rl.generation.client import EngineClient
from nemo_rl.generation.engine import Engine, EngineSpec, Probe
from nemo_rl.generation.replica import Replica
from nemo_rl.planning.engines import EngineLayout
from nemo_rl.records.sampling import Completion, Request
from nemo_rl.records.trajectory import Floats, Tokens

Question = Callable[[EngineClient], Awaitable[None]]


@dataclass
class Affinity:
    """Sticky routing: a group stays on one engine, which prefills its prompt once and caches its earlier turns."""

    client: EngineClient | None = None


class Engines:
    def __init__(self, replicas: Sequence[Replica], colocated: bool = False, in_flight: bool = False) -> None:
        self.replicas = replicas
        self._colocated = colocated
        self._in_flight = in_flight
        self._serving: list[EngineClient] = []  # the engines that have the current weights; none during a refit
        self._woken = asyncio.Event()
        self._asked: dict[EngineClient, asyncio.Task[None]] = {}
        self._unanswered = Counter[EngineClient]()  # the questions that each has failed to answer

    @classmethod
    async def start(
        cls, supervisor: Supervisor, spec: EngineSpec, layout: EngineLayout, devices: Sequence[Device], peers: int
    ) -> "Engines":
        by_replica = batched(batched(devices, layout.engine_ranks), layout.data_parallel_size)
        replicas = [Replica(supervisor, spec, index, engines, peers) for index, engines in enumerate(by_replica)]
        await asyncio.gather(*(replica.start() for replica in replicas))
        return cls(replicas, spec.config.colocated.enabled, spec.asynchrony.in_flight)

    @property
    def workers(self) -> list[RemoteWorker[Engine]]:
        return [client.worker for client in self._clients]

    async def generate(self, request: Request, affinity: Affinity) -> Completion:
        """Samples on the least busy engine. If that fails, the request runs again on another, or on its replacement."""
        while True:
            up = await self.until_serving()
            if affinity.client is None or affinity.client not in up:
                affinity.client = min(up, key=lambda client: client.load)
            client, unanswered = affinity.client, self._unanswered[affinity.client]
            with contextlib.suppress(WorkerLost):
                completion = await client.generate(request)
                if (asked := self._asked.get(client)) and not asked.done():
                    await asyncio.wait([asked])
                if self._unanswered[client] == unanswered:  # a response may span several refits
                    return completion

    async def until_serving(self) -> list[EngineClient]:
        while not (up := [client for client in self._serving if client.is_up]):
            self._woken.clear()
            await self._woken.wait()
        return up

    async def generate_on_each(self, requests: Sequence[Request]) -> dict[str, list[Completion]]:
        results = await asyncio.gather(*(asyncio.gather(*map(client.generate, requests)) for client in self._clients))
        return dict(zip((worker.name for worker in self.workers), results, strict=True))

    async def probe(self, tokens: Tokens) -> dict[str, Probe]:
        probes = await call_all(self.workers, Engine.probe, tokens)
        return dict(zip((worker.name for worker in self.workers), probes, strict=True))

    async def score(self, tokens: Tokens) -> Floats:
        """The log-probability of each token but the first. `hold` waits for requests, but not for this."""
        return (await min(self._clients, key=lambda client: client.load).worker.call(Engine.probe, tokens)).logprobs

    async def cache_block(self) -> int:
        return await self.workers[0].call(Engine.cache_block)

    async def draft_metrics(self) -> dict[str, float]:
        accepted, drafted = map(sum, zip(*await call_all(self.workers, Engine.draft_counts), strict=True))
        return {"draft_acceptance_rate": accepted / drafted} if drafted else {}

    async def hold(self) -> None:
        """Starts no request until `wake`. Running requests are paused for an in-flight refit, and awaited otherwise."""
        self._serving = []
        await self._until_answered()
        up = [client for client in self._clients if client.is_up]
        await asyncio.gather(*(c.worker.call(Engine.pause) if self._in_flight else c.drain() for c in up))

    async def wake(self, question: Question | None = None) -> None:
        """Each engine is asked `question` beside its requests. Its responses count only once it has answered."""
        waking = asyncio.ensure_future(call_all(self.workers, Engine.wake))
        self._asked = {own: asyncio.create_task(self._ask(own, waking, question)) for own in self._clients if question}
        for asked in self._asked.values():
            asked.add_done_callback(lambda task: task.cancelled() or task.exception())  # `waking` may have failed
        await waking
        self._serving = self._clients
        self._woken.set()

    async def answers(self) -> None:
        """Waits until every engine has answered or failed, and then raises the first failure."""
        await self._until_answered()
        for asked in self._asked.values():
            asked.result()

    async def make_room(self) -> None:
        """Puts colocated engines to sleep. One that fails has freed its memory too, and the next refit replaces it."""
        if self._colocated:
            await self.hold()
            await asyncio.gather(*(_sleep(client.worker) for client in self._clients if client.is_up))

    async def _ask(self, client: EngineClient, waking: Awaitable[object], question: Question) -> None:
        try:
            await waking
            await question(client)
        except BaseException:
            self._serving = [own for own in self._serving if own is not client]
            self._unanswered[client] += 1
            raise

    async def _until_answered(self) -> None:
        if waiting := [asked for asked in self._asked.values() if not asked.done()]:
            await asyncio.wait(waiting)

    @property
    def _clients(self) -> list[EngineClient]:
        return [client for replica in self.replicas for client in replica.clients]


async def _sleep(worker: RemoteWorker[Engine]) -> None:
    with contextlib.suppress(WorkerLost):
        await worker.call(Engine.sleep)
