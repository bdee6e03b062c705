"""Weight sync, which recipes call a refit: the policy's weights go to the engines, and the result is verified.

The transfer compares checksums. Then engine and trainer score one fixed sequence, the probe, and must agree.
"""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, count
from pathlib import Path

import numpy as np

from nemo_rl.config import Config
from nemo_rl.distributed.process_group import StoreAddress
from nemo_rl.distributed.workers import RemoteWorker
from nemo_rl.generation.group import Engines
from nemo_rl.planning.engine_weights import engine_quantisation
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.records.sampling import Completion, Request, Sampling
from nemo_rl.records.trajectory import Floats, Sample, Tokens
from nemo_rl.refit.coordinator import WeightTransfer
from nemo_rl.refit.shared_folder import SharedFolder
from nemo_rl.refit.source import WeightSource
from nemo_rl.runtime.adapter_probes import AdapterProbes
from nemo_rl.runtime.guard import Guard
from nemo_rl.runtime.worker_groups import WorkerGroups
from nemo_rl.tracking.metrics import Metrics
from nemo_rl.tracking.timer import Timer

logger = logging.getLogger(__name__)

_PROBE_TOKENS, _ADAPTER_PROBE_TOKENS = 48, 64
_AUDITED_RESPONSES, _AUDITED_TOKENS = 8, 12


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
        engines = self.workers.engines
        with self.timer("prepare_for_generation/total"):
            # The trainer scores the probe beside the engines, unless they are about to take its memory.
            early = await self.score_probe() if self.workers.offload.policy_frees_memory else None
            sizes = await self.transfer(version)
            expected, answers, fresh, drafts = await asyncio.gather(
                self.score_probe() if early is None else asyncio.sleep(0, early),
                engines.probe(self.probe),
                self._sample_afresh(version),
                engines.draft_metrics(),
            )
            errors = [self.guard.check_probe(version, *answer, expected) for answer in answers.items()]
            metrics = {"refit_probe_error": max(errors)} | sizes
            metrics |= (
                {"fresh_logprob_error": await self._audit(version, fresh, self.audit_sampling)}
                if self.audit_sampling
                else {}
            )
        return metrics | drafts

    async def transfer(self, version: int) -> Metrics:
        """Sends the weights and gives the engines the devices. The result has the refit's sizes."""
        with self.timer("prepare_for_generation/offload"):
            await self.workers.share_for_refit()
        with self.timer("prepare_for_generation/transfer_and_update_weights"):
            self.is_transferring = True
            if not self._transfer:
                self._transfer = await self._connect()
            sizes = await self._transfer.send(version)
            self.is_transferring = False
        with self.timer("prepare_for_generation/wake"):
            await self.workers.give_to_engines()
        return sizes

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
        return (await self.workers.policy.forward([Sample.scoring(self.probe[:1], self.probe[1:])], Sampling()))[0]

    async def check_adapters(self, version: int, usual_error: float) -> None:
        """Leaves the engines with a probe's adapter, so a refit must follow."""
        lora = self.workers.policy.spec.model.lora
        assert lora
        probes = AdapterProbes(lora, self.workers, self.probe[:_ADAPTER_PROBE_TOKENS], self.guard.adapter_limit)
        await probes.run(partial(self.transfer, version), usual_error)

    @property
    def _audited_prompt(self) -> Tokens:
        return self.probe[: -min(_AUDITED_TOKENS, len(self.probe) // 2)]

    async def _sample_afresh(self, version: int) -> dict[str, list[Completion]]:
        """Each engine samples a little, beside its other work, while the trainer has the very same weights."""
        if not self.audit_sampling:
            return {}
        prompt, seeds = self._audited_prompt, range(version * _AUDITED_RESPONSES, (version + 1) * _AUDITED_RESPONSES)
        request = Request(
            prompt, 0, len(self.probe) - len(prompt), self.audit_sampling, ignores_stops=True, is_urgent=True
        )
        return await self.workers.engines.generate_on_each([replace(request, seed=seed) for seed in seeds])

    async def _audit(self, version: int, answers: dict[str, list[Completion]], sampling: Sampling) -> float:
        unused = self.workers.policy.spec.config.measured_kinds
        samples = [
            replace(Sample.scoring(self._audited_prompt, completion.tokens), replay=completion.replay.without(*unused))
            for completions in answers.values()
            for completion in completions
        ]
        trainer = batched(await self.workers.policy.forward(samples, sampling), _AUDITED_RESPONSES)
        return max(
            self.guard.check_audit(version, engine, [completion.logprobs for completion in completions], logprobs)
            for (engine, completions), logprobs in zip(answers.items(), trainer, strict=True)
        )
