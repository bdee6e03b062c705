"""The one loop. Variants change what it is handed, not the loop."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from nemo_rl.algorithms.advantages import to_samples
from nemo_rl.algorithms.batches import Batches
from nemo_rl.algorithms.checkpoints import Checkpoints
from nemo_rl.algorithms.deadline import Deadline
from nemo_rl.algorithms.dumps import DumpedBatches, Dumps
from nemo_rl.algorithms.refit import NoRefit, Refit
from nemo_rl.algorithms.report import Report
from nemo_rl.algorithms.traces import Traces
from nemo_rl.algorithms.update import Updater
from nemo_rl.algorithms.validation import Validator
from nemo_rl.config.schema.grpo import GrpoConfig
from nemo_rl.tracking.status import StatusFile


@dataclass(frozen=True)
class Grpo:
    config: GrpoConfig
    batches: Batches | DumpedBatches
    dumps: Dumps
    traces: Traces
    updater: Updater
    refit: Refit | NoRefit
    validator: Validator
    checkpoints: Checkpoints
    deadline: Deadline
    report: Report
    status: StatusFile

    async def run(self) -> None:
        step, is_last = await self._resume()
        self.deadline.start_timing()

        while not (is_last or self.deadline.reached):
            if not (batch := await self.refit.meanwhile(self.batches.next(step + 1))).groups:
                break
            step += 1
            is_last = self._is_last(step)
            with self.report.timer("advantage_calculation"):
                samples = to_samples(batch.groups, self.config)
            keep_batch = partial(self.dumps.keep, step, batch)
            async with self.dumps.keeping(step, batch), self.traces.recording(step):
                with self.checkpoints.updating(step, batch.prompts_drawn):
                    update = await self.updater.train(step, samples, batch.age(step), keep_batch)
            validation, is_complete = None, False
            try:
                self.checkpoints.note_metrics(self.report.training(step, batch, samples, update))
                await self.checkpoints.start_if_due(is_last or self.deadline.reached, self.deadline.exists)
                update |= await self.refit(version=step)
                validation = await self._unless_signalled(partial(self.validator.if_due, step, is_last))
                is_complete = bool(validation) or not self.validator.is_due(step, is_last)
            finally:  # the step has been trained, so it is logged whatever comes of the rest
                metrics = self.report.step(step, batch, samples, update, validation)
                self.checkpoints.note_metrics(metrics, is_complete)
            is_last = is_last or self.validator.is_good_enough(metrics)
            is_last = is_last or self.deadline.is_near(self.checkpoints.save_seconds)
            self.status.update(step=step, longest_step_s=self.deadline.longest_step)

        with self.report.timer("checkpointing"):
            await self.checkpoints.save_last(in_a_hurry=self.deadline.was_signalled)

    async def _resume(self) -> tuple[int, bool]:
        """The step that the run goes on from, and whether it is the last. It may still need its validation."""
        progress = await self.checkpoints.resume()
        step, metrics = progress.total_steps, progress.metrics or {}
        is_last = self._is_last(step)
        self.status.update(step=step)
        await self.refit.start(version=step)
        self.dumps.writer.continue_after(step)
        if progress.is_complete:
            self.report.start(step, await self._unless_signalled(partial(self.validator.at_start, step)))
        else:
            validation = await self._unless_signalled(partial(self.validator.if_due, step, is_last))
            metrics = self.report.start_again(step, metrics, validation)
            self.checkpoints.note_metrics(metrics, bool(validation) or not self.validator.is_due(step, is_last))
        return step, is_last or self.validator.is_good_enough(metrics)

    def _is_last(self, step: int) -> bool:
        return step >= self.config.max_num_steps or self.batches.exhausted

    async def _unless_signalled[Result](self, validate: Callable[[], Awaitable[Result]]) -> Result | None:
        return await self.refit.meanwhile(self.deadline.unless_signalled(validate))
