"""A data-parallel engine group: engines that share their MoE experts, and so start, step and fail together."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from nemo_rl.config.schema.engines import ENGINE_TYPES
from nemo_rl.distributed.placement import Device
from nemo_rl.distributed.supervisor import Supervisor
from nemo_rl.distributed.workers import RemoteWorker
from nemo_rl.errors import RunError, WorkerLost
from nemo_rl.generation.client import EngineClient
from nemo_rl.generation.engine import EngineRank, EngineSpec
from nemo_rl.generation.vllm.variables import vllm_variables

ENGINES = {backend: engine.class_path for backend, engine in ENGINE_TYPES.items()}
_FOLLOWER = "nemo_rl.generation.vllm.engine:VllmFollower"


class Replica:
    def __init__(
        self, supervisor: Supervisor, spec: EngineSpec, index: int, engines: Sequence[Sequence[Device]], peers: int
    ) -> None:
        self._supervisor = supervisor
        self._spec = spec
        self._index = index
        self._engines = engines
        self._peers = peers
        self.clients: list[EngineClient] = []
        self.on_failure: Callable[[RunError], None] = supervisor.fail
        self._processes: list[RemoteWorker[Any]] = []
        self._ending: asyncio.Task[None] | None = None

    @property
    def has_failed(self) -> bool:
        return self._ending is not None

    @property
    def notice_seconds(self) -> float:
        """vLLM computes in processes of its own, whose death an engine takes a moment to report."""
        return 5 if self._spec.config.engine.has_subprocesses else 0

    async def start(self) -> None:
        """Starts or restarts the engines. Each has a process on each of its nodes, and the first takes the requests."""
        if self._ending:
            await self._ending
        self._ending = None
        by_engine = [self._spawn(engine, devices) for engine, devices in enumerate(self._engines)]
        self._processes = [worker for workers in by_engine for worker in workers]
        self.clients = [EngineClient(workers[0]) for workers in by_engine]
        leader = self._processes[0]
        ports = (await leader.free_port(), await leader.free_port())
        builds = []
        for engine, workers in enumerate(by_engine):
            for node, worker in enumerate(workers):
                rank = EngineRank(worker.name, engine, len(by_engine), node, len(workers), leader.address, ports)
                builds.append(worker.build(_FOLLOWER if node else ENGINES[self._spec.config.backend], self._spec, rank))
        await asyncio.gather(*builds)

    def give_up(self, error: RunError) -> None:
        """Fails the replica's requests with `error`, and ends its processes."""
        if not self._ending:
            self._ending = asyncio.create_task(self._supervisor.end(self._processes))
            for worker in self._processes:
                worker.failure = worker.failure or WorkerLost(*error.args)
            for client in self.clients:
                client.fail(error)

    def _spawn(self, engine: int, devices: Sequence[Device]) -> list[RemoteWorker[Any]]:
        config, name = self._spec.config, f"engine {self._index * len(self._engines) + engine}"
        env_vars = vllm_variables(self._spec) if config.engine.takes_kwargs else {}
        nodes = [list(group) for _, group in groupby(devices, key=lambda device: device.host)]
        names = [name, *(f"{name} node {node}" for node in range(1, len(nodes)))]
        workers = [self._supervisor.spawn(n, node, self._peers, env_vars) for n, node in zip(names, nodes, strict=True)]
        for worker in workers:
            worker.on_failure = self._fail
        return workers

    def _fail(self, error: RunError) -> None:
        self.give_up(error)
        self.on_failure(error)
