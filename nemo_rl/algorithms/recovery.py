"""Replacing engine replicas that died or hung, while the run goes on."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass

from nemo_rl.algorithms.sharing import DeviceSharing
from nemo_rl.config import Config
from nemo_rl.distributed.supervisor import Supervisor
from nemo_rl.distributed.workers import call_all
from nemo_rl.errors import RunError, WorkerLost
from nemo_rl.tracking.sinks import Metrics

logger = logging.getLogger(__name__)


@dataclass
class Restarts:
    """Of one job, which may be several launches."""

    of_engines: int = 0
    of_policy: int = 0
    has_started: bool = False  # a failure before that would most likely come again

    def allow_for_policy(self, error: WorkerLost, config: Config) -> None:
        """Or raise."""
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
    """It only notes a loss. The loop acts on that when it has the policy to spare, for a refit."""

    def __init__(self, sharing: DeviceSharing, supervisor: Supervisor, restarts: Restarts, limit: int) -> None:
        self._sharing, self._supervisor, self.restarts, self._limit = sharing, supervisor, restarts, limit
        self._replicas, self.is_needed = sharing.engines.replicas, asyncio.Event()

    def begin(self) -> None:
        self.restarts.has_started = True
        for replica in self._replicas:
            replica.on_loss = self._note

    async def confirms_a_loss(self) -> bool:
        """A call often fails on a healthy worker first, because its peer is gone."""
        await self._supervisor.roll_call()
        with contextlib.suppress(TimeoutError):
            delay = max((replica.notice_seconds for replica in self._replicas), default=0)
            await asyncio.wait_for(self.is_needed.wait(), delay)
        return self.is_needed.is_set()

    def abandon_transfer(self) -> None:
        """Engines cannot leave a transfer halfway."""
        for replica in self._replicas:
            replica.give_up(WorkerLost("Another replica was lost in the middle of a refit."))

    async def replace_the_lost(self) -> None:
        """Afterwards no request runs, and the policy has its devices, as before any refit."""
        self.is_needed.clear()
        await call_all(self._sharing.policy.workers, "close_refit_links", timeout=self._supervisor.patience)
        await self._sharing.vacate()
        starts = (replica.start() for replica in self._replicas if replica.is_lost)
        for outcome in await asyncio.gather(*starts, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        await self._sharing.give_to_policy()

    async def end_engines(self) -> None:
        """For the last save of a run that ends early. It gives the policy its devices, whatever the engines were at."""
        policy = self._sharing.policy
        await self._supervisor.end_all_but(policy.workers)
        # It has a short limit, since ranks may be waiting in a collective for one that has failed.
        await call_all(policy.workers, "close_refit_links", timeout=self._supervisor.patience)
        if self._sharing.offload.moves_policy:
            await policy.reload()

    def _note(self, error: RunError) -> None:
        if not isinstance(error, WorkerLost):
            self._supervisor.fail(error)
        elif self.restarts.of_engines >= self._limit:
            used = f"Replicas have been replaced {self._limit} time(s), which is cluster.max_engine_restarts."
            self._supervisor.fail(RunError(f"{error}\n  {used}" if self._limit else str(error)))
        else:
            self.restarts.of_engines += 1
            logger.warning("%s\n  Its replica is replaced, and its requests run again.", error)
            self.is_needed.set()
