"""A refit, and its proof: the checksums of the transfer, then one fixed sequence through engine and trainer."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, cycle
from typing import Any, cast

import numpy as np

from nemo_rl.algorithms.adapter_probes import AdapterProbes
from nemo_rl.algorithms.guard import Guard
from nemo_rl.algorithms.recovery import Recovery
from nemo_rl.algorithms.sharing import DeviceSharing
from nemo_rl.data.examples import Example
from nemo_rl.errors import RunError
from nemo_rl.models.architecture import Architecture
from nemo_rl.models.lora import Lora
from nemo_rl.records.sampling import Completion, Request, Sampling
from nemo_rl.records.trajectory import Floats, Sample, Tokens
from nemo_rl.refit.coordinator import WeightTransfer
from nemo_rl.tracking.sinks import Metrics
from nemo_rl.tracking.timer import Timer

_PROBE_TOKENS, _ADAPTER_PROBE_TOKENS = 48, 64
_AUDITED_RESPONSES, _AUDITED_TOKENS = 8, 12


@dataclass
class Refit:
    connect: Callable[[], Awaitable[WeightTransfer]]
    sharing: DeviceSharing
    recovery: Recovery
    guard: Guard
    probe: Tokens
    audited: Sampling | None  # where the rollouts are too old for the guard to be strict with them
    timer: Timer
    lora: Lora | None
    _transfer: WeightTransfer | None = None
    _version: int = 0

    async def start(self, version: int) -> None:
        noise = (await self(version))["refit_probe_error"]
        if self.lora:
            probes = AdapterProbes(
                self.lora, self.sharing, self.probe[:_ADAPTER_PROBE_TOKENS], self.guard.adapter_limit
            )
            await probes.run(partial(self._hand_over, version), noise)
            await self(version)
        self.recovery.begin()

    async def __call__(self, version: int) -> Metrics:
        self._version = version
        while True:
            try:
                if self.recovery.is_needed.is_set():
                    self._transfer = None
                    await self.recovery.replace_the_lost()
                return await self._refit(version) | self.recovery.restarts.metrics()
            except RunError:
                if not await self.recovery.confirms_a_loss():
                    raise

    async def meanwhile[Result](self, work: Awaitable[Result]) -> Result:
        """Waits for work that needs only the engines, and replaces those that are lost on the way."""
        task: asyncio.Future[Any] = asyncio.ensure_future(work)
        while not task.done():
            loss = asyncio.create_task(self.recovery.is_needed.wait())
            await asyncio.wait([task, loss], return_when=asyncio.FIRST_COMPLETED)
            loss.cancel()
            if not task.done():
                await self(self._version)
        return cast(Result, task.result())

    async def _refit(self, version: int) -> Metrics:
        with self.timer("prepare_for_generation/total"):
            # The trainer scores the probe beside the engines, unless they are about to take its memory.
            early = await self._score_probe() if self.sharing.offload.makes_room else None
            size = await self._hand_over(version)
            expected, answers, fresh, drafts = await asyncio.gather(
                self._score_probe() if early is None else asyncio.sleep(0, early),
                self.sharing.engines.probe(self.probe),
                self._sample_afresh(version),
                self.sharing.engines.draft_metrics(),
            )
            errors = [self.guard.check_probe(version, *answer, expected) for answer in answers.items()]
            metrics = {"refit_probe_error": max(errors), "refit_bytes": size}
            metrics |= {"fresh_logprob_error": await self._audit(version, fresh, self.audited)} if self.audited else {}
        return metrics | drafts

    async def _score_probe(self) -> Floats:
        return (await self.sharing.policy.forward([Sample.scoring(self.probe[:1], self.probe[1:])], Sampling()))[0]

    async def _hand_over(self, version: int) -> int:
        with self.timer("prepare_for_generation/offload"):
            await self.sharing.share_for_refit()
        with self.timer("prepare_for_generation/transfer_and_update_weights"):
            try:
                self._transfer = self._transfer or await self.connect()
                size = await self._transfer.send(version)
            except RunError:
                if await self.recovery.confirms_a_loss():
                    self.recovery.abandon_transfer()
                raise
        with self.timer("prepare_for_generation/wake"):
            await self.sharing.give_to_engines()
        return size

    @property
    def _audited_prompt(self) -> Tokens:
        return self.probe[: -min(_AUDITED_TOKENS, len(self.probe) // 2)]

    async def _sample_afresh(self, version: int) -> dict[str, list[Completion]]:
        """Each engine samples a little, beside its other work, while the trainer has the very same weights."""
        if not self.audited:
            return {}
        prompt, seeds = self._audited_prompt, range(version * _AUDITED_RESPONSES, (version + 1) * _AUDITED_RESPONSES)
        request = Request(prompt, 0, len(self.probe) - len(prompt), self.audited, ignores_stops=True, is_urgent=True)
        return await self.sharing.engines.ask_each([replace(request, seed=seed) for seed in seeds])

    async def _audit(self, version: int, answers: dict[str, list[Completion]], sampling: Sampling) -> float:
        prompt = self._audited_prompt
        samples = [replace(Sample.scoring(prompt, c.tokens), routes=c.routes) for own in answers.values() for c in own]
        scores = batched(await self.sharing.policy.forward(samples, sampling), _AUDITED_RESPONSES)
        return max(
            self.guard.check_audit(version, engine, [completion.logprobs for completion in own], theirs)
            for (engine, own), theirs in zip(answers.items(), scores, strict=True)
        )


@dataclass(frozen=True)
class NoRefit:
    """In a run without engines."""

    recovery: Recovery

    async def start(self, version: int) -> None:
        self.recovery.begin()

    async def __call__(self, version: int) -> Metrics:
        return self.recovery.restarts.metrics()

    async def meanwhile[Result](self, work: Awaitable[Result]) -> Result:
        return await work


def probe_sequence(
    examples: Iterable[Example],
    encode: Callable[[Example], Tokens],
    model: Architecture,
    context: int,
    cache_block: int,
) -> Tokens:
    """Real prompts, end to end: on random tokens, precision alone would part engine and trainer.

    Where the context allows, it reaches into sparse attention, and fills a block of the prefix cache.
    """
    length = min(context - 1, _PROBE_TOKENS + max(cache_block, model.indexer.top_k if model.indexer else 0))
    tokens, source = np.zeros(0, np.int32), cycle(examples)
    while len(tokens) < length:
        tokens = np.concatenate([tokens, encode(next(source))])
    return tokens[:length]
