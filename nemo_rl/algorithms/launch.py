"""One launch of a training run: its checks, its folders and its workers, whichever loop it has."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, ExitStack
from functools import partial
from pathlib import Path

from nemo_rl.algorithms.checkpoints import Checkpointer, RunData
from nemo_rl.algorithms.deadline import Deadline
from nemo_rl.algorithms.resuming import ResumeCandidates, fingerprint, set_other_logs_aside
from nemo_rl.config import Config
from nemo_rl.config.import_paths import absolute
from nemo_rl.distributed.network import joins_a_cluster, staging_folder
from nemo_rl.errors import RunError, WorkerLost
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.planning.plan import Plan
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.policy.tracing import tracing
from nemo_rl.runtime.recovery import Restarts
from nemo_rl.runtime.start import Runtime, run
from nemo_rl.runtime.worker_groups import WorkerGroups
from nemo_rl.tracking.phases import phase
from nemo_rl.tracking.status import FINISHED, PAUSED, StatusFile, ask_for_new_attempt
from nemo_rl.tracking.tracker import Tracker, claim_folder

logger = logging.getLogger(__name__)

Loop = tuple[Callable[[], Awaitable[None]], Checkpointer]  # what runs it, and what saves it after a failure


class Launch(ABC):
    """All is read and checked before a worker starts."""

    def __init__(self, config: Config, plan: Plan, restarts: Restarts, closing: ExitStack) -> None:
        self.config, self.plan, self.restarts, self.closing = config, plan, restarts, closing
        with phase("reading the data and the tokenizer"):
            self.data = data = self.read_data()
        held_out = fingerprint(data.validation) if data.validation else None
        self.candidates = ResumeCandidates.find(config, plan.model, fingerprint(data.stream.rows), held_out)
        data.stream.position = self.candidates.start.consumed_samples
        self.last_step = min(config.loop.max_num_steps, self.candidates.start.total_steps + self.steps_left())

    @abstractmethod
    def read_data(self) -> RunData: ...

    @abstractmethod
    def steps_left(self) -> int:
        """For how many more steps the data lasts at most."""

    @abstractmethod
    def prepare(self) -> tuple[PolicySpec, EngineSpec | None]:
        """Finds the weights, once it is known that there is something to train."""

    @abstractmethod
    async def build_loop(self, runtime: Runtime, workers: WorkerGroups) -> Loop: ...

    def other_files(self) -> list[Path]:
        """What every node must be able to read, beside the weights of the models in the policy's processes."""
        return []

    def limits(self) -> dict[str, bool]:
        """Whether each key that can end the run has done so already."""
        return {
            "grpo.max_num_steps": self.candidates.start.total_steps >= self.config.loop.max_num_steps,
            "grpo.max_num_epochs": not self.data.stream.remaining,
        }

    def tracing(self, workers: WorkerGroups) -> Callable[[int], AbstractAsyncContextManager[None]]:
        return partial(tracing, workers.policy, self.config.logger, self.tracker.folder)

    def run(self) -> bool:
        """Returns whether the run came to its end."""
        config, saving, closing, start = self.config, self.config.checkpointing, self.closing, self.candidates.start
        limits = self.limits() if start.total_steps and start.is_complete else {}
        limit = next((config.in_own_words(key) for key, is_reached in limits.items() if is_reached), None)
        finished = self.candidates.check_finished(limit) if limit else None

        log_dir = Path(config.logger.log_dir).expanduser()
        closing.enter_context(claim_folder(log_dir, "logger.log_dir"))
        self.status = status = StatusFile(log_dir, self.last_step)
        closing.enter_context(status.recording_failure())
        if finished:
            set_other_logs_aside(log_dir, self.candidates)  # a sweep's table is about to read them
            logger.info("Nothing to do: %s has reached %s.", finished.folder, limit)
            status.update(step=start.total_steps, checkpoint=str(finished.folder))
            status.enter(FINISHED)
            return True
        if saving.enabled:
            closing.enter_context(claim_folder(self.candidates.store.root, "checkpointing.checkpoint_dir"))
        policy, engine = self.prepare()
        set_other_logs_aside(log_dir, self.candidates)
        self.tracker = Tracker(config.logger, self.candidates.settings, self.last_step)
        closing.callback(self.tracker.close)
        logger.info("Starting %s. Logs are in %s.", self.plan.summary(), self.tracker.folder)
        if self.last_step < config.loop.max_num_steps:
            logger.info("The data lasts until step %d at most (%s.max_num_epochs).", self.last_step, config.algorithm)

        self.deadline = Deadline(saving.deadline_seconds, status.earlier.longest_step_s, saving.enabled)
        try:
            run(config, self.plan, self.tracker.folder, lambda runtime: self._train(runtime, policy, engine))
        except WorkerLost as error:
            if self.deadline.was_signalled:
                raise
            self.restarts.allow_for_policy(error, config)
            if staging_folder():  # the other nodes see the new checkpoints only once they have started again
                ask_for_new_attempt()
                raise
            return False
        status.enter(PAUSED if self.deadline.reached else FINISHED)
        return True

    async def _train(self, runtime: Runtime, policy: PolicySpec, engine: EngineSpec | None) -> None:
        if self.config.checkpointing.enabled:
            self.deadline.catch_signals()
        if workers := await self.deadline.unless_signalled(lambda: self._start_workers(runtime, policy, engine)):
            loop, checkpoints = await self.build_loop(runtime, workers)
            runtime.supervisor.rescue = checkpoints.rescue if self.config.checkpointing.enabled else None
            try:
                await loop()
            except RunError as error:
                workers.explain(error)
                raise

    async def _start_workers(self, runtime: Runtime, policy: PolicySpec, engine: EngineSpec | None) -> WorkerGroups:
        config = self.config
        names = [config.logger.log_dir, *[config.checkpointing.checkpoint_dir] * config.checkpointing.enabled]
        folders = [Path(name).expanduser().resolve() for name in names]
        if staging := staging_folder():  # the other nodes write only there
            folders = [staging]
        locks = [folder / ".lock" for folder in folders if not staging]  # another folder of that name lacks them
        self.status.enter("preflight" if joins_a_cluster(config.cluster) else "loading")
        agents = {f"env.{name}.function" for name in config.agents}  # they run on the driver's node alone
        functions = [absolute(path) for key, path in config.functions().items() if key not in agents]
        placement = await runtime.reserve_devices(policy, folders, [*locks, *self.other_files()], functions)
        self.status.enter("loading")
        return await runtime.start(placement, policy, engine)
