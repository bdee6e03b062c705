"""Replacing engine replicas that died or hung, while the run goes on."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass
from typing import Any, cast

from nemo_rl.config import Config
from nemo_rl.distributed.supervisor import Supervisor
from nemo_rl.errors import RunError, WorkerLost
from nemo_rl.refit.verification import WrongRefit
from nemo_rl.runtime.proof import Proof
from nemo_rl.runtime.refit import Refit
from nemo_rl.tracking.metrics import Metrics
from nemo_rl.tracking.phases import in_phase

logger = logging.getLogger(__name__)


@dataclass
class Restarts:
    """The restarts of one job, which may be several launches."""

    of_engines: int = 0
    of_policy: int = 0
    has_started: bool = False  # a failure before that would most likely come again

    def allow_for_policy(self, error: WorkerLost, config: Config) -> None:
        """Counts a restart of the policy, or raises if none is allowed."""
        limit = config.cluster.max_policy_restarts
        if not (limit and self.has_started):
            raise error
        if not config.checkpointing.enabled:
            raise RunError(f"{error}\n  With checkpointing.enabled, the run would go on from its last checkpoint.")
        if self.of_policy == limit:
            raise RunError(f"{error}\n  The run has restarted {limit} time(s), which is cluster.max_policy_restarts.")
        self.of_policy += 1
        logger.warning("%s\n  The run goes back to its last checkpoint (%d of %d times).", error, self.of_policy, limit)

    def metrics(self) -> Metrics:
        counts = {"engine_restarts": self.of_engines, "policy_restarts": self.of_policy}
        return {name: count for name, count in counts.items() if count}


class Recovery:
    """Refits that replace failed engines. A failure waits until the loop can spare the policy, which a refit needs."""

    def __init__(self, refit: Refit, supervisor: Supervisor, restarts: Restarts, limit: int) -> None:
        self._refit, self._supervisor, self._restarts, self._limit = refit, supervisor, restarts, limit
        self._workers, self._replicas = refit.workers, refit.workers.engines.replicas
        self._has_failed = asyncio.Event()
        self._version = 0
        self._proof: Proof | None = None  # the one that is open

    async def start(self, version: int) -> None:
        """The first refit, with its whole proof. An engine that fails before it is done ends the run."""
        self._version = version
        if self._replicas:
            metrics = await in_phase("syncing the weights to the engines", self._refit(version))
            if self._workers.policy.spec.model.lora:
                await self._refit.check_adapters(version, metrics["refit_probe_error"])
                await in_phase("syncing the adapter to the engines", self._refit(version))
        logger.info("The workers are ready. The run's next step is %d.", version + 1)
        self._restarts.has_started = True
        for replica in self._replicas:
            replica.on_failure = self._note_failure

    async def refit(self, version: int) -> Proof | None:
        """Returns once the policy is free. Its weights must not change before `prove`."""
        await self.prove()
        self._version = version
        while self._replicas:
            async with self._surviving_a_lost_engine():
                if self._has_failed.is_set():
                    await self._replace_failed_replicas()
                self._proof = await self._refit.start(version)
                return self._proof
        return None  # a run on dumps has no engines

    async def prove(self) -> None:
        """Judges the last refit's proof, if it is still open. The policy must be between two calls."""
        if proof := self._proof:
            async with self._surviving_a_lost_engine():
                await proof.answered
            await proof.judge(self._workers.policy, self._refit.guard)
            self._end_proof()

    @contextlib.asynccontextmanager
    async def proving_every_refit(self) -> AsyncIterator[None]:
        try:
            yield
            await self.prove()
        finally:
            self._end_proof()

    async def replacing_failed_engines[Result](self, work: Awaitable[Result]) -> Result:
        """Waits for work that needs only the engines. The idle policy judges an open proof, and refits replacements."""
        task: asyncio.Future[Any] = asyncio.ensure_future(work)
        try:
            while not task.done():
                failure = asyncio.create_task(self._has_failed.wait())
                answered = [self._proof.answered] if self._proof else []
                await asyncio.wait([task, failure, *answered], return_when=asyncio.FIRST_COMPLETED)
                failure.cancel()
                if not task.done():
                    await (self.refit(self._version) if self._has_failed.is_set() else self.prove())
            if task.exception():  # wrong weights would be the better explanation
                await self.prove()
            return cast(Result, task.result())
        finally:
            task.cancel()

    async def end_engines(self) -> None:
        """Gives the policy its devices, whatever the engines were doing, for the last save of a run that ends early."""
        policy = self._workers.policy
        await self._supervisor.end_all_but(policy.workers)
        await policy.close_refit_links(self._supervisor.heartbeat_timeout)
        if self._workers.offload.moves_policy:
            await policy.reload()

    def _end_proof(self) -> None:
        proof, self._proof = self._proof, None
        if proof:
            proof.end()

    @contextlib.asynccontextmanager
    async def _surviving_a_lost_engine(self) -> AsyncIterator[None]:
        try:
            yield
        except RunError as error:
            if isinstance(error, WrongRefit) or not await self._confirms_a_failure():
                raise
            for replica in self._replicas if self._refit.is_transferring else ():  # none can leave it halfway
                replica.give_up(WorkerLost("Another replica was lost in the middle of a refit."))

    async def _confirms_a_failure(self) -> bool:
        """A call often fails on a healthy worker first, because its peer is gone."""
        await self._supervisor.ping_all()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_failed.wait(), max(replica.notice_seconds for replica in self._replicas))
        return self._has_failed.is_set()

    async def _replace_failed_replicas(self) -> None:
        """Afterwards no request runs, and the policy has its devices, as before any refit."""
        self._has_failed.clear()
        self._refit.disconnect()
        await self._workers.policy.close_refit_links(self._supervisor.heartbeat_timeout)
        await self._workers.offload_policy()
        starts = (replica.start() for replica in self._replicas if replica.has_failed)
        for outcome in await asyncio.gather(*starts, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        await self._workers.give_to_policy()

    def _note_failure(self, error: RunError) -> None:
        if not isinstance(error, WorkerLost):
            self._supervisor.fail(error)
        elif self._restarts.of_engines >= self._limit:
            used = f"Replicas have been replaced {self._limit} time(s), which is cluster.max_engine_restarts."
            self._supervisor.fail(RunError(f"{error}\n  {used}" if self._limit else str(error)))
        else:
            self._restarts.of_engines += 1
            logger.warning("%s\n  Its replica is replaced, and its requests run again.", error)
            self._has_failed.set()
