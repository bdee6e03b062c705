"""Who has the policy and who has the engines, and the proven refit that hands the engines to another adapter."""

import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import numpy as np

from nemo_rl.algorithms.adapter_probes import AdapterProbes
from nemo_rl.algorithms.guard import Guard
from nemo_rl.algorithms.sharing import DeviceSharing
from nemo_rl.errors import RunError
from nemo_rl.generation.group import Affinity
from nemo_rl.policy.pool import Pool
from nemo_rl.records.sampling import Request, Sampling
from nemo_rl.records.trajectory import Floats, Sample
from nemo_rl.refit.coordinator import WeightTransfer
from nemo_rl.server.offer import Offer
from nemo_rl.server.refusals import Refusal
from nemo_rl.server.turns import Turns

logger = logging.getLogger(__name__)

_PROBE_TOKENS, _ADAPTER_PROBE_TOKENS = 48, 64


@dataclass(frozen=True)
class Weights:
    """For the engines. Those with one name are the same."""

    name: str
    install: Callable[[], Awaitable[None]]  # in the policy


class Devices:
    def __init__(self, pool: Pool, sharing: DeviceSharing, guard: Guard, colocated: bool) -> None:
        self.pool, self.engines, self._sharing = pool, sharing.engines, sharing
        self._guard, self._colocated, self._policy_turns, self._engine_turns = guard, colocated, Turns(), Turns()
        self._versions, self._policy_is_ready = itertools.count(), False
        self._serving: str | None = None

    async def start(self, connect: Callable[[], Awaitable[WeightTransfer]], offer: Offer) -> None:
        """Gives the engines the base, and proves that they apply an adapter on each kind of target."""
        await self.pool.install(None)
        await self._sharing.share_for_refit()
        self._transfer = await connect()
        await self._hand_over()
        # There is no data, and on random tokens precision alone would part engine and trainer. So the base writes it.
        indexer, first = offer.model.architecture.indexer, np.array([*offer.model.end_tokens, 0][:1], np.int32)
        beyond = max(await self.engines.cache_block(), indexer.top_k if indexer else 0)
        request = Request(first, 0, min(offer.context - 1, _PROBE_TOKENS + beyond) - 1, Sampling(), ignores_stops=True)
        self._probe = np.concatenate([first, (await self.engines.generate(request, Affinity())).tokens])

        await self._give_to_policy()
        expected, version = await self._expected(), await self._hand_over()
        answers = await self.engines.probe(self._probe)
        noise = max(self._guard.check_probe(version, *answer, expected) for answer in answers.items())
        probes = AdapterProbes(
            offer.lora, self._sharing, self._probe[:_ADAPTER_PROBE_TOKENS], self._guard.adapter_limit
        )
        await probes.run(self._hand_over, noise)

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
                await self._refit(weights)
            if not self._colocated:
                await policy_turn.aclose()
            yield

    async def _refit(self, weights: Weights) -> None:
        """A faulty transfer ends the server. A failed probe does not, since wild weights are enough to cause one."""
        await self._give_to_policy()
        await weights.install()
        if not np.isfinite(expected := await self._expected()).all():
            raise Refusal("These weights give log-probabilities that are not finite.", "Go back to an earlier state.")
        version = await self._hand_over()
        for engine, probe in (await self.engines.probe(self._probe)).items():
            try:
                self._guard.check_probe(version, engine, probe, expected)
            except RunError as error:
                if probe.cached_tokens:
                    raise
                logger.warning("%s is not sampled. %s", weights.name, cause := str(error).splitlines()[0])
                raise Refusal(cause, "If this adapter has diverged, go back to an earlier state.") from None
        self._serving = weights.name

    async def _expected(self) -> Floats:
        return (await self.pool.policy.forward([Sample.scoring(self._probe[:1], self._probe[1:])], Sampling()))[0]

    async def _hand_over(self) -> int:
        self._serving, self._policy_is_ready = None, False
        await self._sharing.share_for_refit()
        await self._transfer.send(version := next(self._versions))
        await self._sharing.give_to_engines()
        return version

    async def _give_to_policy(self) -> None:
        if not self._policy_is_ready:
            self._policy_is_ready = True
            self._serving = None if self._colocated else self._serving  # an engine that has slept needs a refit
            await self._sharing.give_to_policy()
