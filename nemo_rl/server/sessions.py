"""A session is one ServiceClient. Its adapters and samplers, whose ids start with the session's, end with it."""

import logging
import time
import uuid
from dataclasses import dataclass, field
from functools import partial

from nemo_rl.models.lora import Lora
from nemo_rl.policy.lora.pool import Pool
from nemo_rl.policy.lora.pool_worker import PooledAdapter
from nemo_rl.server import limits
from nemo_rl.server.adapters import ClientAdapter, SharedState
from nemo_rl.server.checkpoints import SavedAdapter
from nemo_rl.server.errors import ApiError, NotFound
from nemo_rl.server.samplers import ClientSampler
from nemo_rl.server.scheduler import SamplerWeights

logger = logging.getLogger(__name__)
_HOW_TO_END = f"Close a ServiceClient; one whose process is gone ends after {limits.IDLE_SECONDS // 60} minutes."


@dataclass
class ClientSession:
    name: str
    owner: str
    last_heard: float = field(default_factory=time.monotonic)
    adapters: dict[str, ClientAdapter] = field(default_factory=dict)
    samplers: dict[str, ClientSampler] = field(default_factory=dict)

    def child(self, kind: str, number: int | None) -> str:
        if number is None or not 0 <= number < 10**18:
            raise ApiError(f"A client's number in its session is {number}.", "Count from 0.")
        return f"{self.name}:{kind}:{number}"

    def check_new_sampler(self, name: str) -> None:
        if name in self.samplers:
            raise ApiError(f"{name} exists already.", "Give each sampling client its own number.")
        if len(self.samplers) >= limits.SAMPLERS:
            raise ApiError(f"This session has made {limits.SAMPLERS} sampling clients.", "Start another ServiceClient.")


class Sessions:
    def __init__(self, shared: SharedState) -> None:
        self.shared = shared
        self._open: dict[str, ClientSession] = {}

    def open(self, owner: str) -> ClientSession:
        if len(self._of(owner)) >= limits.SESSIONS:
            raise ApiError(f"This key has {limits.SESSIONS} open sessions, which is the limit.", _HOW_TO_END)
        session = ClientSession(uuid.uuid4().hex, owner)
        return self._open.setdefault(session.name, session)

    def find(self, owner: str, name: str) -> ClientSession:
        """`name` is the id of the session, or of an adapter or a sampler in it."""
        session = self._open.get(name.partition(":")[0])
        if session is None or session.owner != owner:
            raise _gone(name)
        session.last_heard = time.monotonic()
        return session

    def adapter(self, owner: str, name: str) -> ClientAdapter:
        adapter = self.find(owner, name).adapters.get(name)
        if adapter is None or adapter.has_failed:
            raise _gone(name)
        return adapter

    def sampler(self, owner: str, name: str) -> ClientSampler:
        if (sampler := self.find(owner, name).samplers.get(name)) is None:
            raise _gone(name)
        if sampler.is_retired:
            cause = f"The weights of {name} are gone: an adapter keeps the {limits.SNAPSHOTS} last used without a name."
            raise NotFound(cause, "Use save_weights_for_sampler for weights that are to last.")
        return sampler

    def add_adapter(self, session: ClientSession, name: str, lora: Lora) -> ClientAdapter:
        if name in session.adapters:
            raise ApiError(f"{name} exists already.", "Create another training client.")
        adapters = (adapter for other in self._of(session.owner) for adapter in other.adapters.values())
        if sum(not adapter.has_failed for adapter in adapters) >= limits.ADAPTERS:
            raise ApiError(f"This key has {limits.ADAPTERS} adapters in training, which is the limit.", _HOW_TO_END)
        logger.info("Key %s starts %s, of rank %d.", session.owner[:8], name, lora.rank)
        return session.adapters.setdefault(name, ClientAdapter(session.owner, PooledAdapter(name, lora), self.shared))

    def add_sampler(self, session: ClientSession, name: str, saved: SavedAdapter | None) -> None:
        """Adds a sampler of the base model, or of a checkpoint, which is read for each refit and not kept in memory."""
        session.check_new_sampler(name)
        scheduler = self.shared.scheduler
        weights = SamplerWeights("The base", partial(scheduler.pool.install, None))
        if saved:
            weights = SamplerWeights(str(saved.folder), partial(_install, scheduler.pool, saved), saved.address.path)
        session.samplers[name] = ClientSampler(session.owner, scheduler, self.shared.tasks, weights)

    def close(self, session: ClientSession) -> None:
        del self._open[session.name]
        for sampler in session.samplers.values():
            sampler.refuse_waiting(f"Session {session.name} ended before this request ran.")
        for adapter in session.adapters.values():
            self.shared.tasks.start(adapter.close())

    def close_silent(self) -> None:
        for session in [s for s in self._open.values() if time.monotonic() - s.last_heard > limits.IDLE_SECONDS]:
            logger.info("Session %s of key %s has gone silent, and ends.", session.name, session.owner[:8])
            self.close(session)

    def _of(self, owner: str) -> list[ClientSession]:
        return [session for session in self._open.values() if session.owner == owner]


async def _install(pool: Pool, saved: SavedAdapter) -> None:
    if not saved.folder.exists():
        raise NotFound(f"{saved.address.path} has been deleted or replaced.", "Create another sampling client.")
    adapter = PooledAdapter(str(saved.folder), saved.record.lora, is_trained=False)
    await pool.read(adapter, saved.folder, with_optimizer=False)
    await pool.install(adapter)
    await pool.drop(adapter)


def _gone(name: str) -> NotFound:
    cause = f"This key has no {name[:200]}: it never had, its session has ended, or the server has restarted."
    return NotFound(cause, "Go on from a saved state, with a new ServiceClient.")
