"""When a run saves, when it must stop, and how it resumes.

A save starts right after the update, while the policy has the devices, and is committed once the step's metrics exist.
"""

import asyncio
import contextlib
import logging
import shutil
import time
from dataclasses import dataclass, replace
from typing import Any

from nemo_rl.algorithms.inputs import Inputs
from nemo_rl.algorithms.sharing import DeviceSharing
from nemo_rl.checkpointing.changes import check_changes
from nemo_rl.checkpointing.checkpoint import Checkpoint, Progress
from nemo_rl.checkpointing.model_files import write_model_files
from nemo_rl.checkpointing.store import Store
from nemo_rl.checkpointing.tensors import DamagedCheckpoint, StoredTensors, write_index
from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.errors import RunError
from nemo_rl.models.model import Model
from nemo_rl.tracking.sinks import Metrics
from nemo_rl.tracking.status import StatusFile
from nemo_rl.tracking.timer import Timer

logger = logging.getLogger(__name__)

_SALVAGE_SECONDS = 20


@dataclass(frozen=True)
class Candidates:
    """The checkpoints that a run may resume from, newest first, as far as the driver alone can tell."""

    store: Store
    whole: list[Checkpoint]
    damaged: list[Checkpoint]

    @classmethod
    def find(cls, config: Config, model: Model) -> "Candidates":
        found = cls(Store(config.checkpointing), [], [])
        for checkpoint in found.store.newest_first() if config.checkpointing.enabled else ():
            try:
                if not found.whole:
                    checkpoint.progress()
                    StoredTensors(checkpoint.tensors)
                    if changes := check_changes(checkpoint, config.settings(), model):
                        logger.info("Changed since %s was saved:\n  %s", checkpoint.folder, "\n  ".join(changes))
                found.whole.append(checkpoint)
            except DamagedCheckpoint as error:
                found.reject(checkpoint, error)
        found.require_one()
        return found

    def reject(self, checkpoint: Checkpoint, error: DamagedCheckpoint) -> None:
        logger.warning("%s is damaged and is skipped: %s.", checkpoint.folder.name, error)
        self.damaged.append(checkpoint)

    def require_one(self) -> None:
        if self.damaged and not self.whole:
            cause = f"Every checkpoint in {self.store.root} is damaged."
            raise refuse("checkpointing.checkpoint_dir", cause, "Restore one, or name another folder to start afresh.")


class Checkpoints:
    def __init__(
        self,
        config: Config,
        candidates: Candidates,
        model: Model,
        inputs: Inputs,
        sharing: DeviceSharing,
        timer: Timer,
        status: StatusFile,
    ) -> None:
        self._config, self._settings, self._candidates = config.checkpointing, config.settings(), candidates
        self._in_background = config.policy.megatron_cfg.checkpoint.async_save
        self._model, self._precision = model, config.policy.precision
        self._inputs, self._sharing, self._policy, self._timer = inputs, sharing, sharing.policy, timer
        self._progress, self._saved_step = Progress(), 0
        self._draft: Checkpoint | None = None
        self._committing: asyncio.Task[None] | None = None
        self._status, self._save_started, self._longest_save = status, 0.0, 0.0

    @property
    def save_seconds(self) -> float | None:
        """From a save's start to its commit: this job's longest, or until it has one, the last job's."""
        return self._longest_save or self._status.earlier.longest_save_s or None

    async def resume(self) -> tuple[int, Metrics]:
        """The step that the run goes on from, which is 0 at the start, and that step's metrics."""
        candidates = self._candidates
        while candidates.whole:
            checkpoint = candidates.whole[0]
            try:
                self._progress = checkpoint.progress()
                await self._policy.load(checkpoint.tensors, self._progress.optimizer_updates)
            except DamagedCheckpoint as error:
                candidates.reject(candidates.whole.pop(0), error)
                continue
            logger.info("Resumed from %s.", checkpoint.folder)
            self._status.update(checkpoint=str(checkpoint.folder))
            break
        candidates.require_one()
        if self._config.enabled:
            candidates.store.discard_unfinished()
        for checkpoint in candidates.damaged:
            candidates.store.set_aside(checkpoint)
        self._inputs.prompts.position = self._progress.consumed_samples
        self._saved_step = self._progress.total_steps
        return self._saved_step, self._progress.metrics or {}

    async def start_if_due(self, step: int, is_last: bool, has_deadline: bool) -> None:
        """A run with a deadline saves its first step too, to learn how long that takes."""
        is_trial = has_deadline and not self._save_started and self.save_seconds is None
        with self._timer("checkpointing"):
            if self._committing and self._committing.done():
                await self._wait()  # a failed save ends the run now, not at the next one
            if self._config.enabled and (is_last or is_trial or step % self._config.save_period == 0):
                await self._start(step)

    async def finish_step(self, step: int, prompts_drawn: int, metrics: Metrics) -> None:
        ranking = self._config.metric or ""
        is_unknown = ranking.startswith("train/") and ranking not in metrics and metrics["train/num_valid_samples"]
        if self._config.enabled and is_unknown:
            raise refuse("checkpointing.metric_name", "No step has this metric.", "Take a name from metrics.jsonl.")
        self._progress = replace(
            self._progress,
            total_steps=step,
            consumed_samples=prompts_drawn,
            current_epoch=prompts_drawn // len(self._inputs.examples),
            total_valid_tokens=self._progress.total_valid_tokens + int(metrics["train/global_valid_toks"]),
            metrics={name: value for name, value in metrics.items() if name.startswith(("train/", "validation/"))},
        )
        await self._commit_draft()

    async def save_last(self) -> None:
        """However the run ended."""
        if self._config.enabled and self._saved_step < self._progress.total_steps:
            await self._sharing.give_to_policy()
            await self._start(self._progress.total_steps)
            await self._commit_draft()
        await self._wait()

    async def salvage(self) -> None:
        """When the run fails, a save that is being written in the background may still get done."""
        with contextlib.suppress(RunError, TimeoutError):
            await asyncio.wait_for(self._wait(), _SALVAGE_SECONDS)

    async def _commit_draft(self) -> None:
        if self._draft:
            self._committing, self._draft = asyncio.create_task(self._commit(self._draft, self._progress)), None
        if not self._in_background:
            await self._wait()

    async def _start(self, step: int) -> None:
        await self._wait()
        self._save_started = time.time()
        self._draft, self._saved_step = self._candidates.store.draft(step), step
        updates = await self._policy.start_save(self._draft.tensors, self._config.save_optimizer)
        self._progress = replace(self._progress, optimizer_updates=updates * self._config.save_optimizer)

    async def _wait(self) -> None:
        committing, self._committing = self._committing, None
        if committing:
            await committing

    async def _commit(self, draft: Checkpoint, progress: Progress) -> None:
        def describe_and_rename(blocks: list[Any]) -> None:
            write_index(draft.tensors, blocks)
            write_model_files(draft, self._model, self._precision, self._inputs.tokenizer.hf, self._inputs.stop_tokens)
            draft.write_state(progress, self._settings)
            self._candidates.store.commit(draft, progress.total_steps)

        try:
            await asyncio.to_thread(describe_and_rename, await self._policy.finish_save())
        except Exception as error:  # the tokenizer's writer raises a bare Exception on a full disk
            shutil.rmtree(draft.folder, ignore_errors=True)
            raise RunError(
                f"Step {progress.total_steps} could not be saved: {error}\n"
                "  The earlier checkpoints are whole. Make room, and run the same command to resume."
            ) from None
        self._longest_save = max(self._longest_save, time.time() - self._save_started)
        self._status.saved(self._candidates.store.root / f"step_{progress.total_steps}", self._longest_save)
        logger.info("Saved step %d in %s.", progress.total_steps, self._candidates.store.root)
