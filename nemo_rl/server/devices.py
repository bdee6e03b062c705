"""Who has the policy and who has the engines, and the proven refit that hands the engines to another adapter."""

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
from nemo_rl.server.offer import Offer
from nemo_rl.server.refusals import Refusal
from nemo_rl.server.turns import Turns

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Weights:
    """For the engines. Those with one name are the same."""

    name: str
    install: Callable[[], Awaitable[None]]  # in the policy


class Devices:
    def __init__(self, refit: Refit, colocated: bool) -> None:
        self._refit, self._workers, self._colocated = refit, refit.workers, colocated
        self.pool, self.engines = Pool(refit.workers.policy), refit.workers.engines
        self._policy_turns, self._engine_turns = Turns(), Turns()
        self._versions, self._policy_is_ready = itertools.count(), False
        self._serving: str | None = None

    async def start(self, offer: Offer) -> None:
        """Gives the engines the base, and proves that they apply an adapter on each kind of target."""
        refit = self._refit
        await self.pool.install(None)
        await self._transfer()
        # There is no data, and on random tokens precision alone would part engine and trainer. So the base writes it.
        first = np.array([*offer.model.end_tokens, 0][:1], np.int32)
        request = Request(first, 0, await refit.probe_length(offer.context) - 1, Sampling(), ignores_stops=True)
        refit.probe = np.concatenate([first, (await self.engines.generate(request, Affinity())).tokens])

        await self._workers.give_to_policy()
        usual_error = (await refit(next(self._versions)))["refit_probe_error"]
        await refit.check_adapters(next(self._versions), usual_error)

    @property
    def is_contested(self) -> bool:
        """Whether anyone waits for the turn on the engines to end."""
        return self._engine_turns.is_contested or (self._colocated and self._policy_turns.is_contested)

    @asynccontextmanager
    async def for_training(self, owner: str) -> AsyncIterator[Pool]:
        async with self._policy_turns.take(owner):
            await self._give_to_policy()
            yield self.pool

    @asynccontextmanager
    async def for_sampling(self, owner: str, weights: Weights) -> AsyncIterator[None]:
        """Engines on their own devices need the policy only for the refit, and it trains while they sample."""
        async with self._engine_turns.take(owner), AsyncExitStack() as policy_turn:
            if self._colocated or self._serving != weights.name:
                await policy_turn.enter_async_context(self._policy_turns.take("the engines"))
            if self._serving != weights.name:
                await self._switch_to(weights)
            if not self._colocated:
                await policy_turn.aclose()
            yield

    async def _switch_to(self, weights: Weights) -> None:
        """A faulty transfer ends the server. A failed probe does not, since wild weights are enough to cause one."""
        await self._give_to_policy()
        await weights.install()
        if not np.isfinite(expected := await self._refit.score_probe()).all():
            raise Refusal("These weights give log-probabilities that are not finite.", "Go back to an earlier state.")
        version = await self._transfer()
        for engine, probe in (await self.engines.probe(self._refit.probe)).items():
            try:
                self._refit.guard.check_probe(version, engine, probe, expected)
            except RunError as error:
                if probe.cached_tokens:
                    raise
                logger.warning("%s is not sampled. %s", weights.name, cause := str(error).splitlines()[0])
                raise Refusal(cause, "If this adapter has diverged, go back to an earlier state.") from None
        self._serving = weights.name

    async def _transfer(self) -> int:
        self._serving, self._policy_is_ready = None, False
        await self._refit.transfer(version := next(self._versions))
        return version

    async def _give_to_policy(self) -> None:
        if not self._policy_is_ready:
            self._policy_is_ready = True
            self._serving = None if self._colocated else self._serving  # an engine that has slept needs a refit
            await self._workers.give_to_policy()
