"""The offline loop, which trains on stored responses. SFT, DPO and reward models differ only in their objective."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from nemo_rl.algorithms.checkpoints import Checkpointer
from nemo_rl.algorithms.deadline import Deadline
from nemo_rl.algorithms.offline.batches import RowBatch, RowBatches
from nemo_rl.algorithms.offline.metrics import OfflineMetrics
from nemo_rl.algorithms.offline.update import OfflineUpdater
from nemo_rl.algorithms.offline.validation import OfflineValidator
from nemo_rl.config.schema.offline import OfflineConfig
from nemo_rl.tracking.metrics import Metrics
from nemo_rl.tracking.phases import in_phase
from nemo_rl.tracking.status import StatusFile


@dataclass(frozen=True)
class Offline:
    config: OfflineConfig
    batches: RowBatches
    tracing: Callable[[int], AbstractAsyncContextManager[None]]  # profiles the steps that the recipe names
    updater: OfflineUpdater
    validator: OfflineValidator
    checkpoints: Checkpointer
    deadline: Deadline
    metrics: OfflineMetrics
    status: StatusFile

    async def run(self) -> None:
        step = await self.resume()
        self.deadline.start_timing()

        while not (self._is_last(step) or self.deadline.reached):
            batch = await self.batches.next()
            if not batch.rows:  # every row that was left is too long
                break
            step += 1
            metrics = await self.train(step, batch)
            validation: Metrics | None = None
            try:
                await self.start_saving(step, metrics)
                validation = await self.validate(step)
            finally:  # the step has been trained, so it is logged whatever comes of the rest
                logged = self.metrics.log_step(step, metrics, validation or {})
                self.checkpoints.note_metrics(logged, is_complete=validation is not None)
            if not self._is_last(step):
                self.deadline.is_near(self.checkpoints.save_seconds)
            self.status.update(step=step, longest_step_s=self.deadline.longest_step)

        with self.metrics.timer("checkpointing"):
            await self.checkpoints.save_last(in_a_hurry=self.deadline.was_signalled)

    async def train(self, step: int, batch: RowBatch) -> Metrics:
        async with self.tracing(step):
            with self.checkpoints.updating(step, batch.rows_drawn):
                return await self.updater.train(step, batch.rows) | {"dropped_rows": batch.dropped}

    async def start_saving(self, step: int, metrics: Metrics) -> None:
        self.checkpoints.note_metrics(self.metrics.after_update(metrics))
        await self.checkpoints.start_if_due(self._is_last(step) or self.deadline.reached, self.deadline.has_time_limit)

    async def validate(self, step: int) -> Metrics | None:
        """Empty if none is due, and None if a signal cut it short."""
        if not self.validator.is_due(step, self._is_last(step)):
            return {}
        return await self.deadline.unless_signalled(self.validator.run)

    async def resume(self) -> int:
        """The step that the run goes on from, which is 0 at the start."""
        progress = await self.checkpoints.resume()
        step = progress.total_steps
        self.status.update(step=step)
        if not progress.is_complete:  # the run stopped before this step was validated
            validation = await self.validate(step)
            logged = self.metrics.start(step, (progress.metrics or {}) | (validation or {}), repeats_it=True)
            self.checkpoints.note_metrics(logged, is_complete=validation is not None)
        elif self.checkpoints.is_new_run and self.validator.is_due(0, is_last=False):
            validation = await in_phase("validating the starting weights", self.validate(0))
            self.metrics.start(step, validation or {})
        else:
            self.metrics.start(step, {})
        return step

    def _is_last(self, step: int) -> bool:
        return step >= self.config.max_num_steps or self.batches.exhausted
