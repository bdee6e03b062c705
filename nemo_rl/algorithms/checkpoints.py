"""When a run saves: on its schedule, at its end, and after a failure that leaves the policy whole.

A save starts right after the update, while the policy has the devices, and is committed as soon as it is written.
The step's last metrics are added once it has been validated, and only then are older checkpoints deleted.
"""

import asyncio
import logging
import shutil
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nemo_rl.algorithms.base_updater import BaseUpdater
from nemo_rl.algorithms.resuming import ResumeCandidates, run_id_in
from nemo_rl.checkpointing.checkpoint import Checkpoint, Progress
from nemo_rl.checkpointing.model_files import write_model_files
from nemo_rl.checkpointing.tensors import RankFile, write_index
from nemo_rl.config import Config
from nemo_rl.data.stream import Stream
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.distributed.staging import Staging
from nemo_rl.errors import RunError
from nemo_rl.policy.critic.group import Critic
from nemo_rl.tracking.metrics import Metrics
from nemo_rl.tracking.status import StatusFile

logger = logging.getLogger(__name__)

_TOKENS = "train/global_valid_toks"


@dataclass(frozen=True)
class RunData:
    """What a checkpoint records of a run's data."""

    stream: Stream[Any, Any]
    validation: list[Any]  # the rows
    tokenizer: Tokenizer
    stop_tokens: tuple[int, ...]


class Checkpointer:
    def __init__(
        self,
        config: Config,
        candidates: ResumeCandidates,
        data: RunData,
        updater: BaseUpdater,
        end_engines: Callable[[], Awaitable[None]],
        status: StatusFile,
    ) -> None:
        self._config = config.checkpointing
        self._candidates = candidates
        self._in_background = config.policy.megatron_cfg.checkpoint.async_save
        self._model, self._data, self._updater, self._end_engines = candidates.model, data, updater, end_engines
        self._precision = config.policy.precision
        self._policy = updater.workers.policy
        self._critic = Critic(self._policy) if config.ppo else None
        self._store = candidates.store
        self._log_dir = Path(config.logger.log_dir).expanduser()
        self._progress = Progress()  # of the last step whose updates are all applied
        self._writing: asyncio.Task[None] | None = None
        self._last_begun = 0  # the last step that has a checkpoint, or is getting one
        self._status, self._longest_save = status, 0.0

    @property
    def save_seconds(self) -> float | None:
        """The longest save of this job, from start to commit, or of the last job until this one has saved."""
        return self._longest_save or self._status.earlier.longest_save_s or None

    @property
    def is_new_run(self) -> bool:
        """Whether the run has no checkpoint of its own to resume from. A branch is new at its parent's step."""
        return not self._candidates.intact

    async def resume(self) -> Progress:
        """Loads the newest whole checkpoint, or a new branch's parent. Without either, the result is step 0."""
        candidates = self._candidates
        await candidates.load_into(self._policy)
        if not self.is_new_run:
            logger.info("Resumed from %s.", candidates.intact[0].folder)
            self._status.update(checkpoint=str(candidates.intact[0].folder))
        if self._config.enabled:
            self._store.discard_unfinished()
        for checkpoint in candidates.damaged:
            self._store.set_aside(checkpoint)
        self._progress, self._last_begun = candidates.start, candidates.start.total_steps
        self._data.stream.position = self._progress.consumed_samples
        return self._progress

    @contextmanager
    def updating(self, step: int, prompts_drawn: int) -> Iterator[None]:
        """Surrounds a step's updates. Once the last is applied, this is the step that a failure saves."""
        updater, epoch = self._updater, prompts_drawn // len(self._data.stream.rows)
        after = replace(self._progress, total_steps=step, consumed_samples=prompts_drawn, current_epoch=epoch)
        after, is_done = replace(after, metrics=None, is_complete=False), False
        try:
            yield
            is_done = True
        finally:
            if is_done or (updater.has_begun and not updater.updates_left):
                self._progress, updater.has_begun = after, False

    def note_metrics(self, metrics: Metrics, is_complete: bool = False) -> None:
        """Until the step is complete, all of its metrics are kept, since a resumed run would log them again."""
        if not self._config.enabled:
            return
        progress = self._progress
        tokens = metrics.get(_TOKENS, 0) - (progress.metrics or {}).get(_TOKENS, 0)
        kept = {name: value for name, value in metrics.items() if name.startswith(("train/", "validation/"))}
        self._progress = replace(
            progress,
            total_valid_tokens=progress.total_valid_tokens + int(tokens),
            metrics=kept if is_complete else metrics,
            is_complete=is_complete,
            run_id=run_id_in(self._log_dir),
        )
        if progress.total_steps == self._last_begun:
            self._writing = asyncio.create_task(self._amend(self._writing, self._progress))

    async def start_if_due(self, is_last: bool, has_deadline: bool) -> None:
        """A run with a deadline saves its first step too, to learn how long that takes."""
        is_trial = has_deadline and not self._writing and self.save_seconds is None
        is_due = is_last or is_trial or self._progress.total_steps % self._config.save_period == 0
        with self._updater.timer("checkpointing"):
            if self._writing and self._writing.done():
                await self._wait()  # a failed save ends the run now, not at the next one
            if self._config.enabled and is_due:
                await self._start()

    async def save_last(self, in_a_hurry: bool = False) -> None:
        await self._wait()
        if self._config.enabled and not self._is_saved:
            await (self._end_engines() if in_a_hurry else self._updater.workers.give_to_policy())
            await self._start()
            await self._wait()

    async def rescue(self) -> None:
        """Saves the last finished step after a failure or Ctrl-C. That failure stays the one that is reported."""
        step = self._progress.total_steps
        try:
            await self._wait()
        except BaseException as error:
            logger.warning("%s", error)
        if self._is_saved or any(worker.failure for worker in self._policy.workers):
            return
        if self._updater.has_begun:
            logger.warning("Step %d is not saved: the next had begun to change the weights.", step)
            return
        logger.info("Saving step %d before the run ends.", step)
        try:
            await self.save_last(in_a_hurry=True)
        except Exception as error:
            logger.warning("The last save failed. %s", error)

    @property
    def _is_saved(self) -> bool:
        """Also true before this launch's first step, when there is nothing new to save."""
        step = self._progress.total_steps
        return step <= self._candidates.start.total_steps or self._store.at(step).folder.exists()

    async def _start(self) -> None:
        """The policy may change once this returns. A save is a task of its own, and outlives a cancelled loop."""
        await self._wait()
        draft = self._store.draft(self._progress.total_steps)
        self._last_begun = self._progress.total_steps
        staging = Staging(draft.folder)
        copying = asyncio.create_task(self._copy(draft, staging))
        self._writing = asyncio.create_task(self._commit(draft, staging, copying))
        await asyncio.wait([copying])
        if copying.cancelled() or copying.exception() or not self._in_background:
            await self._wait()

    async def _wait(self) -> None:
        if writing := self._writing:
            await asyncio.wait([writing])
            self._writing = None
            writing.result()

    async def _copy(self, draft: Checkpoint, staging: Staging) -> Progress:
        if self._critic:
            await self._critic.start_save(await staging.folder_for(draft.critic_tensors), self._config.save_optimizer)
        updates = await self._policy.start_save(await staging.folder_for(draft.tensors), self._config.save_optimizer)
        return replace(self._progress, optimizer_updates=updates * self._config.save_optimizer)

    async def _commit(self, draft: Checkpoint, staging: Staging, copying: asyncio.Task[Progress]) -> None:
        def describe_and_rename(progress: Progress, blocks: list[RankFile], of_critic: list[RankFile]) -> None:
            write_index(draft.tensors, blocks)
            if self._critic:
                write_index(draft.critic_tensors, of_critic)
            write_model_files(draft, self._model, self._precision, self._data.tokenizer.hf, self._data.stop_tokens)
            draft.write_state(progress, self._candidates.settings)
            self._store.commit(draft, progress.total_steps)

        step, started = self._progress.total_steps, time.time()
        try:
            progress, blocks = await copying, await self._policy.finish_save()
            of_critic = await self._critic.finish_save() if self._critic else []
            await staging.collect()
            await asyncio.to_thread(describe_and_rename, progress, blocks, of_critic)
        except Exception as error:  # the tokenizer's writer raises a bare Exception on a full disk
            remedy = "The earlier checkpoints are whole. If the disk is full, make room; the same command resumes."
            raise RunError(f"Step {step} could not be saved: {error}\n  {remedy}") from None
        finally:
            shutil.rmtree(draft.folder, ignore_errors=True)
        self._longest_save = max(self._longest_save, time.time() - started)
        self._status.saved(self._store.at(step).folder, self._longest_save)
        logger.info("Saved step %d in %s.", step, self._store.root)

    async def _amend(self, saving: asyncio.Task[None] | None, progress: Progress) -> None:
        if saving:
            await saving
        if self._store.at(progress.total_steps).folder.exists():
            await asyncio.to_thread(self._store.amend, progress)
