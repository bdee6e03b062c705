"""The policy worker group, as the driver sees it."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_rl.checkpointing.tensors import RankFile
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.packing import DataParallelShard, Packing, pack_sequences
from nemo_rl.distributed.actor import Worker
from nemo_rl.distributed.pickling import pickled, stored_once
from nemo_rl.distributed.placement import Device
from nemo_rl.distributed.process_group import Membership, StoreAddress
from nemo_rl.distributed.supervisor import Supervisor
from nemo_rl.distributed.workers import RemoteWorker, call_all
from nemo_rl.errors import UserError
from nemo_rl.losses.interface import Loss
from nemo_rl.planning.memory import Offload
from nemo_rl.policy.critic.spec import ActorCriticSpec
from nemo_rl.policy.critic.worker import ActorCriticWorker
from nemo_rl.policy.distillation.worker import StudentWorker
from nemo_rl.policy.flops import peak_flops
from nemo_rl.policy.lora.pool_worker import PoolWorker
from nemo_rl.policy.lora.store import StoreCapacity
from nemo_rl.policy.spec import PassResult, PolicySpec, Update
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.records.replay import NO_REPLAY
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.trajectory import Floats, Sample, TeacherLogprobs


class Policy:
    def __init__(self, workers: list[RemoteWorker[Any]], spec: PolicySpec, store: StoreAddress, device: str) -> None:
        self.workers, self.spec, self.store = workers, spec, store
        self.peak_flops = (peak_flops(device) or 0) * len(workers)  # 0: unknown
        self._packed_ahead: dict[tuple[Sample, ...], list[DataParallelShard]] = {}

    @classmethod
    async def start(
        cls, supervisor: Supervisor, spec: PolicySpec, devices: Sequence[Device], peers: int, pool: StoreCapacity | None
    ) -> "Policy":
        """With `pool`, the ranks hold the server's many adapters."""
        plain = ActorCriticWorker if isinstance(spec, ActorCriticSpec) else PolicyWorker
        worker_class = PoolWorker if pool else StudentWorker if spec.distillation else plain
        arguments, env_vars = (spec, pool) if pool else (spec,), spec.config.megatron_cfg.env_vars or {}
        workers, store = await start_ranks(supervisor, "policy rank", worker_class, arguments, devices, peers, env_vars)
        return cls(workers, spec, store, await workers[0].call(PolicyWorker.device_name))

    async def forward(self, samples: Sequence[Sample], sampling: Sampling, reference: bool = False) -> list[Floats]:
        """The log-probabilities of each sample's labels, under the current weights or the reference model's."""
        if reference:  # the reference model makes its own choices
            samples = [replace(sample, replay=NO_REPLAY) for sample in samples]
        result = await self.run_pass(self.spec, samples, False, PolicyWorker.forward, sampling, reference)
        return [result.logprobs[index] for index in range(len(samples))]

    async def evaluate(self, samples: Sequence[Sample], sampling: Sampling, loss: Loss) -> PassResult:
        """The loss's statistics, without gradients."""
        return await self.run_pass(self.spec, samples, False, PolicyWorker.evaluate, sampling, loss)

    async def forward_backward(
        self, samples: Sequence[Sample], sampling: Sampling, loss: Loss, is_last: bool = True
    ) -> PassResult:
        """Gradients accumulate until `step`, and the call that `is_last` before it starts to reduce them."""
        return await self.run_pass(self.spec, samples, True, PolicyWorker.forward_backward, sampling, loss, is_last)

    def pack_ahead(self, samples: Sequence[Sample]) -> None:
        """Does the driver's part of a coming `forward_backward` over these very samples. It calls no rank."""
        waiting = list(self._packed_ahead.items())[-1:]  # the present step's pass may not have begun
        self._packed_ahead = dict([*waiting, (tuple(samples), _packed(self.spec, samples, training=True))])

    async def teacher_logprobs(self, teacher: int, samples: list[Sample], temperature: float) -> list[TeacherLogprobs]:
        """The teacher's log-probabilities of each sample. A teacher makes its own choices."""
        assert self.spec.distillation
        if not samples:
            return []
        plain = [replace(sample, replay=NO_REPLAY, columns={}) for sample in samples]
        spec = self.spec.distillation.teachers[teacher]
        result = await self.run_pass(spec, plain, False, StudentWorker.teacher_forward, teacher, temperature)
        return [result.teacher_logprobs[index] for index in range(len(samples))]

    async def step(self, training_step: int) -> Update:
        return (await call_all(self.workers, PolicyWorker.step, training_step))[0]

    async def set_probe(self, kind: str | None, strength: float) -> None:
        """Puts a random adapter on one kind of target in place of the real one, which None brings back."""
        await call_all(self.workers, PolicyWorker.set_probe, kind, strength)

    async def offload(self, offload: Offload, for_refit: bool) -> None:
        await call_all(self.workers, PolicyWorker.offload, offload, for_refit)

    async def reload(self) -> None:
        await call_all(self.workers, PolicyWorker.reload)

    async def close_refit_links(self, timeout: float) -> None:
        """The time limit is short, since ranks may be waiting in a collective for one that has failed."""
        await asyncio.gather(*(worker.call_within(timeout, PolicyWorker.close_refit_links) for worker in self.workers))

    async def start_save(self, folder: Path, with_optimizer: bool) -> int:
        """Training may go on once this returns. The result is the number of updates so far."""
        return (await call_all(self.workers, PolicyWorker.start_save, folder, with_optimizer))[0]

    async def finish_save(self) -> list[RankFile]:
        return [block for blocks in await call_all(self.workers, PolicyWorker.finish_save) for block in blocks]

    async def load(self, folder: Path, updates: int, with_optimizer: bool = True) -> None:
        await self.call_to_the_end(PolicyWorker.load, folder, updates, with_optimizer)

    async def call_to_the_end[*Args, R](self, method: Callable[[Any, *Args], R], *args: *Args) -> list[R]:
        """A UserError waits until all ranks end. A file may fail one rank, so no call mixes files and collectives."""

        async def attempt(worker: RemoteWorker[Any]) -> Any:
            try:
                return await worker.call(method, *args)
            except UserError as error:
                return error

        answers = await asyncio.gather(*map(attempt, self.workers))
        if error := next((answer for answer in answers if isinstance(answer, UserError)), None):
            raise error
        return answers

    async def run_pass[*Args](
        self,
        spec: PolicySpec,
        samples: Sequence[Sample],
        training: bool,
        method: Callable[[Any, DataParallelShard, *Args], PassResult],
        *args: *Args,
    ) -> PassResult:
        """Divides the samples among the data-parallel ranks of `spec`, the policy's, a teacher's or the critic's."""
        layout, total = spec.layout, PassResult()
        ahead = self._packed_ahead.pop(tuple(samples), None) if training and spec is self.spec else None
        shards = ahead or _packed(spec, samples, training)
        calls = (worker.call(method, shards[layout.data_rank(rank)], *args) for rank, worker in enumerate(self.workers))
        for result in await asyncio.gather(*calls):
            total.add(result)
        return total


def _packed(spec: PolicySpec, samples: Sequence[Sample], training: bool) -> list[DataParallelShard]:
    shards = pack_sequences(samples, packing_of(spec.config, training, spec.layout.token_multiple), spec.layout.data)
    return [stored_once(pickled(shard)) for shard in shards]


async def start_ranks(
    supervisor: Supervisor,
    title: str,
    worker_class: type[Worker],
    arguments: tuple[Any, ...],
    devices: Sequence[Device],
    peers: int,
    env_vars: Mapping[str, str],
) -> tuple[list[RemoteWorker[Any]], StoreAddress]:
    """Starts one process group, with a rank on each device."""
    workers = [supervisor.spawn(f"{title} {rank}", [device], peers, env_vars) for rank, device in enumerate(devices)]
    store = StoreAddress(workers[0].address, await workers[0].free_port(), supervisor.timeout)
    members = [Membership(rank, len(devices), store, device.gpu is not None) for rank, device in enumerate(devices)]
    shared = list(map(stored_once, arguments))
    await asyncio.gather(*(worker.build(worker_class, members[rank], *shared) for rank, worker in enumerate(workers)))
    return workers, store


def packing_of(config: PolicyConfig, training: bool, multiple: int) -> Packing:
    longest = config.max_total_sequence_length
    if by_tokens := config.batching_by_tokens:
        return Packing(by_tokens.train_mb_tokens if training else by_tokens.logprob_mb_tokens, None, multiple, longest)
    return Packing(None, config.train_micro_batch_size if training else config.logprob_batch_size, multiple, longest)
