"""Weight sync, which recipes call a refit: the policy's weights go to the engines, and the result is verified.

The transfer compares checksums. Then engine and trainer score one fixed sequence, the probe, and must agree (proof.py).
"""

import asyncio
import logging
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from nemo_rl.config import Config
from nemo_rl.distributed.process_group import StoreAddress
from nemo_rl.distributed.workers import RemoteWorker
from nemo_rl.generation.group import Engines, Question
from nemo_rl.planning.engine_weights import engine_quantisation
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.trajectory import Floats, Tokens
from nemo_rl.refit.coordinator import WeightTransfer
from nemo_rl.refit.shared_folder import SharedFolder
from nemo_rl.refit.source import WeightSource
from nemo_rl.runtime.adapter_probes import AdapterProbes
from nemo_rl.runtime.guard import Guard
from nemo_rl.runtime.proof import Proof, score_probe
from nemo_rl.runtime.worker_groups import WorkerGroups
from nemo_rl.tracking.metrics import Metrics
from nemo_rl.tracking.timer import Timer

logger = logging.getLogger(__name__)

_PROBE_TOKENS, _ADAPTER_PROBE_TOKENS = 48, 64
_TRANSFER = "prepare_for_generation/transfer_and_update_weights"


async def connect(
    spec: PolicySpec,
    sources: Sequence[RemoteWorker[WeightSource]],
    engines: Engines,
    store: StoreAddress | SharedFolder | None,
    sends_deltas: bool = False,
) -> WeightTransfer:
    policy, generation = spec.config, spec.config.generation
    return await WeightTransfer.connect(
        sources,
        engines.workers,
        spec.weight_sets,
        policy.engine_precision,
        int(generation.refit_bucket_mb * 2**20),
        store,
        sends_deltas,
        engine_quantisation(generation, spec.model),
        generation.vllm_cfg.pow2_weight_scaling_factors or policy.megatron_cfg.fp8_cfg.enabled,
    )


@dataclass
class Refit:
    workers: WorkerGroups
    guard: Guard
    through_shared_memory: bool  # otherwise over NCCL or Gloo
    timer: Timer
    audit_sampling: Sampling | None = None  # set where rollouts are too old for the guard to be strict with them
    probe: Tokens = field(default_factory=lambda: np.zeros(0, np.int32))
    is_transferring: bool = False  # stays true if a transfer fails
    _transfer: WeightTransfer | None = None
    _connections: "count[int]" = field(default_factory=count)

    @classmethod
    def of(cls, config: Config, workers: WorkerGroups, guard: Guard, timer: Timer) -> "Refit":
        return cls(workers, guard, config.policy.generation.colocated.enabled or config.cluster.in_process, timer)

    async def __call__(self, version: int) -> Metrics:
        """A refit with its whole proof."""
        proof = await self.start(version)
        await proof.answered
        await proof.judge(self.workers.policy, self.guard)
        return proof.metrics

    async def start(self, version: int) -> Proof:
        """As much of a refit as the policy is needed for. Its weights must stay as they are until the proof's end."""
        proof = Proof(version, self.probe, self.audit_sampling)

        async def wake_and_ask(loading: Awaitable[Metrics], timer: Timer) -> None:
            proof.metrics |= await self._finish(loading, timer, proof.ask)

        async def until_answered(waking: Awaitable[None]) -> None:
            await waking
            await self.workers.engines.answers()

        with self.timer("prepare_for_generation/total"):
            if self.workers.offload.policy_frees_memory:  # the engines are about to take the memory for a pass
                proof.expected = await self.score_probe()
            loading = await self._send(version)
            if self.audit_sampling:  # there are older rollouts to train on, so the rest is no phase of a step
                waking = asyncio.create_task(wake_and_ask(loading, Timer()))
            else:
                await (waking := asyncio.create_task(wake_and_ask(loading, self.timer)))
        proof.answered = asyncio.create_task(until_answered(waking))
        proof.answered.add_done_callback(lambda task: task.cancelled() or task.exception())  # the run may end first
        return proof

    async def transfer(self, version: int) -> Metrics:
        """Sends the weights and gives the engines the devices. The result has the refit's sizes."""
        return await self._finish(await self._send(version), self.timer)

    async def _send(self, version: int) -> Awaitable[Metrics]:
        """Returns once the weights have left the policy. The result ends when the engines have them."""
        with self.timer("prepare_for_generation/offload"):
            await self.workers.share_for_refit()
        with self.timer(_TRANSFER):
            self.is_transferring = True
            if not self._transfer:
                self._transfer = await self._connect()
            return await self._transfer.start(version)

    async def _finish(self, loading: Awaitable[Metrics], timer: Timer, question: Question | None = None) -> Metrics:
        with timer(_TRANSFER):
            sizes = await loading
            self.is_transferring = False
        has_drafts = self.workers.policy.spec.config.generation.speculation
        drafts = await self.workers.engines.draft_metrics() if has_drafts else {}  # before the next step's begin
        with timer("prepare_for_generation/wake"):
            await self.workers.give_to_engines(question)
        return sizes | drafts

    async def _connect(self) -> WeightTransfer:
        policy = self.workers.policy
        delta = policy.spec.config.generation.delta_refit
        store: StoreAddress | SharedFolder | None = None
        if delta.folder:
            store = SharedFolder.replacing_earlier(Path(delta.folder).expanduser().resolve())
        elif not self.through_shared_memory:
            store = replace(policy.store, connection=next(self._connections))
        if delta.enabled:
            logger.info("This refit sends every weight, as an engine is new. The next ones send only the changes.")
        return await connect(policy.spec, policy.workers, self.workers.engines, store, delta.enabled)

    def disconnect(self) -> None:
        """The next transfer connects anew, as it must once an engine has been replaced."""
        self._transfer, self.is_transferring = None, False

    async def probe_length(self, context: int) -> int:
        """Where the context allows, the probe reaches into sparse attention and fills a block of the prefix cache."""
        return min(
            context - 1, _PROBE_TOKENS + max(await self.workers.engines.cache_block(), self.guard.sparse_from or 0)
        )

    async def score_probe(self) -> Floats:
        return await score_probe(self.workers.policy, self.probe)

    async def check_adapters(self, version: int, usual_error: float) -> None:
        """Leaves the engines with a probe's adapter, so a refit must follow."""
        lora = self.workers.policy.spec.model.lora
        assert lora
        probes = AdapterProbes(lora, self.workers, self.probe[:_ADAPTER_PROBE_TOKENS], self.guard.adapter_limit)
        await probes.run(partial(self.transfer, version), usual_error)
