"""The generation worker group, as the driver sees it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, groupby

from nemo_rl.distributed.placement import Device
from nemo_rl.distributed.workers import RemoteWorker, Supervisor, call_all
from nemo_rl.generation.engine import EngineSpec, Probe, Seat
from nemo_rl.planning.engines import EngineLayout
from nemo_rl.records.sampling import Completion, Request
from nemo_rl.records.trajectory import Tokens

ENGINES = {
    "transformers": "nemo_rl.generation.embedded.engine:EmbeddedEngine",
    "vllm": "nemo_rl.generation.vllm.engine:VllmEngine",
}
_FOLLOWER = "nemo_rl.generation.vllm.engine:VllmFollower"


@dataclass(frozen=True)
class Engines:
    workers: list[RemoteWorker]
    colocated: bool

    @classmethod
    async def start(
        cls, supervisor: Supervisor, spec: EngineSpec, layout: EngineLayout, devices: Sequence[Device]
    ) -> "Engines":
        replicas = batched(batched(devices, layout.engine_ranks), layout.lockstep)
        peers = sum(device.node_id == devices[0].node_id for device in devices)
        started = await asyncio.gather(
            *(_start_replica(supervisor, spec, index, replica, peers) for index, replica in enumerate(replicas))
        )
        return cls([worker for replica in started for worker in replica], spec.config.colocated.enabled)

    async def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """A group stays on one engine, which computes its prompt once."""
        count = len(self.workers)
        shares = await asyncio.gather(*(w.call("generate", requests[i::count]) for i, w in enumerate(self.workers)))
        return [shares[index % count][index // count] for index in range(len(requests))]

    async def probe(self, tokens: Tokens) -> dict[str, Probe]:
        return dict(zip((w.name for w in self.workers), await call_all(self.workers, "probe", tokens), strict=True))

    async def cache_block(self) -> int:
        return int(await self.workers[0].call("cache_block"))

    async def draft_metrics(self) -> dict[str, float]:
        accepted, drafted = map(sum, zip(*await call_all(self.workers, "draft_counts"), strict=True))
        return {"draft_acceptance_rate": accepted / drafted} if drafted else {}

    async def wake(self) -> None:
        await call_all(self.workers, "wake")

    async def make_room(self) -> None:
        if self.colocated:
            await call_all(self.workers, "sleep")


async def _start_replica(
    supervisor: Supervisor, spec: EngineSpec, replica: int, engines: Sequence[Sequence[Device]], peers: int
) -> list[RemoteWorker]:
    """An engine has a process on each of its nodes, and the first of them takes the requests."""
    env_vars = (spec.config.vllm_cfg.env_vars or {}) if spec.config.backend == "vllm" else {}
    processes: list[list[RemoteWorker]] = []
    for engine, devices in enumerate(engines):
        name = f"engine {replica * len(engines) + engine}"
        nodes = [list(own) for _, own in groupby(devices, key=lambda device: device.node_id)]
        names = [name, *(f"{name} node {node}" for node in range(1, len(nodes)))]
        processes.append([supervisor.spawn(n, own, peers, env_vars) for n, own in zip(names, nodes, strict=True)])
    leader = processes[0][0]
    ports = (await leader.free_port(), await leader.free_port())
    await asyncio.gather(
        *(
            worker.build(
                _FOLLOWER if node else ENGINES[spec.config.backend],
                spec,
                Seat(worker.name, engine, len(engines), node, len(own), leader.address, ports),
            )
            for engine, own in enumerate(processes)
            for node, worker in enumerate(own)
        )
    )
    return [own[0] for own in processes]
