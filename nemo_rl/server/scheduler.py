"""Scheduling clients onto the policy and the engines, and the verified refit that switches the engines' adapter."""

import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import numpy as np

from nemo_rl.errors import RunError
from nemo_rl.generation.group import Affinity
from nemo_rl.policy.lora.pool import Pool
from nemo_rl.records.sampling import Request, Sampling
from nemo_rl.runtime.refit import Refit
from nemo_rl.server.errors import ApiError
from nemo_rl.server.fair_lock import FairLock
from nemo_rl.server.served_model import ServedModel
from nemo_rl.tracking.phases import phase

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SamplerWeights:
    name: str  # equal names mean equal weights, which need no refit
    install: Callable[[], Awaitable[None]]  # loads them into the policy, which the refit reads
    path: str | None = None  # their checkpoint's path, if they were saved


class DeviceScheduler:
    def __init__(self, refit: Refit, colocated: bool) -> None:
        self._refit = refit
        self._colocated = colocated
        self.pool = Pool(refit.workers.policy)
        self.engines = refit.workers.engines
        self._policy_lock, self._engine_lock = FairLock(), FairLock()
        self._versions = itertools.count()
        self._policy_is_ready = False
        self._serving: str | None = None  # the name of the weights in the engines

    async def start(self, served: ServedModel) -> None:
        """Sends the engines the base model, and checks that they apply an adapter on each kind of target."""
        refit = self._refit
        await self.pool.install(None)
        with phase("syncing the weights to the engines"):
            await self._transfer()
            # The base model samples the probe: on random tokens, engine and trainer would differ by precision alone.
            first = np.array([*served.model.end_tokens, 0][:1], np.int32)
            request = Request(first, 0, await refit.probe_length(served.context) - 1, Sampling(), ignores_stops=True)
            refit.probe = np.concatenate([first, (await self.engines.generate(request, Affinity())).tokens])

            await refit.workers.give_to_policy()
            usual_error = (await refit(next(self._versions)))["refit_probe_error"]
        await refit.check_adapters(next(self._versions), usual_error)

    @property
    def is_contended(self) -> bool:
        """Whether anyone waits for the sampler that has the engines."""
        return self._engine_lock.is_contended or (self._colocated and self._policy_lock.is_contended)

    @asynccontextmanager
    async def for_training(self, owner: str) -> AsyncIterator[Pool]:
        async with self._policy_lock.acquire(owner):
            await self._give_to_policy()
            yield self.pool

    @asynccontextmanager
    async def for_sampling(self, owner: str, weights: SamplerWeights) -> AsyncIterator[None]:
        """Engines that are not colocated need the policy only for the refit, and it trains while they sample."""
        async with self._engine_lock.acquire(owner), AsyncExitStack() as policy_lock:
            if self._colocated or self._serving != weights.name:
                await policy_lock.enter_async_context(self._policy_lock.acquire("the engines"))
            if self._serving != weights.name:
                await self._switch_to(weights)
            if not self._colocated:
                await policy_lock.aclose()
            yield

    async def _switch_to(self, weights: SamplerWeights) -> None:
        """A faulty transfer ends the server. A failed probe does not, since a diverged adapter can cause one."""
        await self._give_to_policy()
        await weights.install()
        if not np.isfinite(expected := await self._refit.score_probe()).all():
            raise ApiError("These weights give log-probabilities that are not finite.", "Go back to an earlier state.")
        version = await self._transfer()
        for engine, probe in (await self.engines.probe(self._refit.probe)).items():
            try:
                self._refit.guard.check_probe(version, engine, probe, expected)
            except RunError as error:
                if probe.cached_tokens:
                    raise
                logger.warning("%s is not sampled. %s", weights.name, cause := str(error).splitlines()[0])
                raise ApiError(cause, "If this adapter has diverged, go back to an earlier state.") from None
        self._serving = weights.name

    async def _transfer(self) -> int:
        self._serving, self._policy_is_ready = None, False
        await self._refit.transfer(version := next(self._versions))
        return version

    async def _give_to_policy(self) -> None:
        if not self._policy_is_ready:
            self._policy_is_ready = True
            self._serving = None if self._colocated else self._serving  # an engine that has slept needs a refit
            await self._refit.workers.give_to_policy()
