"""The policy worker group, as the driver sees it."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from nemo_rl.checkpointing.tensors import DamagedCheckpoint, Written
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.packing import Packing, Share, divide
from nemo_rl.distributed.parcel import Parcel
from nemo_rl.distributed.placement import Device
from nemo_rl.distributed.supervisor import Supervisor
from nemo_rl.distributed.workers import RemoteWorker, call_all
from nemo_rl.losses.interface import Loss
from nemo_rl.planning.memory import Offload
from nemo_rl.policy.flops import peak_flops
from nemo_rl.policy.spec import PassResult, PolicySpec, Update
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.trajectory import Floats, Lesson, Sample
from nemo_rl.refit.source import Membership
from nemo_rl.refit.transports import StoreAddress

WORKER = "nemo_rl.policy.worker:PolicyWorker"
STUDENT = "nemo_rl.policy.student:StudentWorker"


class Policy:
    def __init__(self, workers: list[RemoteWorker], spec: PolicySpec, store: StoreAddress, device_name: str) -> None:
        self.workers, self.store, self._spec = workers, store, spec
        self.peak_flops = (peak_flops(device_name) or 0) * len(workers)  # 0: unknown

    @classmethod
    async def start(cls, supervisor: Supervisor, spec: PolicySpec, devices: Sequence[Device], peers: int) -> "Policy":
        env_vars, worker = spec.config.megatron_cfg.env_vars or {}, STUDENT if spec.teaching else WORKER
        workers, store = await start_ranks(supervisor, "policy rank", worker, (spec,), devices, peers, env_vars)
        return cls(workers, spec, store, await workers[0].call("device_name"))

    async def forward(self, samples: Sequence[Sample], sampling: Sampling, reference: bool = False) -> list[Floats]:
        """The log-probabilities of each sample's targets, under the current weights or the starting ones."""
        samples = [replace(sample, routes=None) for sample in samples] if reference else samples  # it routes itself
        result = await self._pass("forward", self._pack(samples, training=False), sampling, reference)
        return [result.logprobs[index] for index in range(len(samples))]

    async def forward_backward(self, samples: Sequence[Sample], sampling: Sampling, loss: Loss) -> PassResult:
        """Gradients accumulate until `step`. The result has only statistics."""
        return await self._pass("forward_backward", self._pack(samples, training=True), sampling, loss)

    async def consult(self, teacher: int, samples: Sequence[Sample], temperature: float) -> list[Lesson]:
        """What that teacher makes of each sample. It chooses its own experts."""
        assert self._spec.teaching
        if not samples:
            return []
        spec, plain = self._spec.teaching.teachers[teacher], [replace(own, routes=None, columns={}) for own in samples]
        result = await self._pass("consult", self._pack(plain, False, spec), teacher, temperature, spec=spec)
        return [result.lessons[index] for index in range(len(samples))]

    async def step(self, training_step: int) -> Update:
        update: Update = (await call_all(self.workers, "step", training_step))[0]
        return update

    async def set_probe(self, kind: str | None, strength: float) -> None:
        """Puts a random adapter on one kind of target in place of the real one, which None brings back."""
        await call_all(self.workers, "set_probe", kind, strength)

    async def start_trace(self) -> None:
        await call_all(self._first_of_each_stage, "start_trace")

    async def finish_trace(self, folder: Path) -> None:
        await call_all(self._first_of_each_stage, "finish_trace", folder)

    @property
    def _first_of_each_stage(self) -> list[RemoteWorker]:
        return self.workers[:: len(self.workers) // len(self._spec.layout.stages)]

    async def offload(self, offload: Offload, for_refit: bool) -> None:
        await call_all(self.workers, "offload", offload, for_refit)

    async def reload(self) -> None:
        await call_all(self.workers, "reload")

    async def start_save(self, folder: Path, with_optimizer: bool) -> int:
        """Training may go on once this returns. The result is the number of updates so far."""
        return int((await call_all(self.workers, "start_save", folder, with_optimizer))[0])

    async def finish_save(self) -> list[Written]:
        return [file for own in await call_all(self.workers, "finish_save") for file in own]

    async def load(self, folder: Path, updates: int) -> None:
        if damage := next(filter(None, await call_all(self.workers, "load", folder, updates)), None):
            raise DamagedCheckpoint(damage)

    def _pack(self, samples: Sequence[Sample], training: bool, spec: PolicySpec | None = None) -> list[Share]:
        spec = spec or self._spec
        return divide(samples, packing_of(spec.config, training, spec.layout.row_multiple), spec.layout.data)

    async def _pass(self, method: str, shares: list[Share], *args: Any, spec: PolicySpec | None = None) -> PassResult:
        """`spec` is a teacher's, in place of the policy's."""
        stored, total = [ray.put(Parcel(own)) for own in shares], PassResult()
        data_rank = (spec or self._spec).layout.data_rank
        calls = (worker.call(method, stored[data_rank(rank)], *args) for rank, worker in enumerate(self.workers))
        for result in await asyncio.gather(*calls):
            total.add(result)
        return total


async def start_ranks(
    supervisor: Supervisor,
    title: str,
    worker_class: str,
    arguments: tuple[Any, ...],
    devices: Sequence[Device],
    peers: int,
    env_vars: Mapping[str, str],
) -> tuple[list[RemoteWorker], StoreAddress]:
    """One process group, with a rank on each device."""
    workers = [supervisor.spawn(f"{title} {rank}", [device], peers, env_vars) for rank, device in enumerate(devices)]
    store = StoreAddress(workers[0].address, await workers[0].free_port(), supervisor.timeout)
    members = [Membership(rank, len(devices), store, device.gpu is not None) for rank, device in enumerate(devices)]
    shared = [ray.put(argument) for argument in arguments]
    await asyncio.gather(*(worker.build(worker_class, members[rank], *shared) for rank, worker in enumerate(workers)))
    return workers, store


def packing_of(config: PolicyConfig, training: bool, multiple: int) -> Packing:
    if by_tokens := config.batching_by_tokens:
        return Packing(by_tokens.train_mb_tokens if training else by_tokens.logprob_mb_tokens, None, multiple)
    return Packing(None, config.train_micro_batch_size if training else config.logprob_batch_size, multiple)
