"""The training loop. Variants such as DAPO or distillation change what it is handed, not the loop."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial

from nemo_rl.algorithms.advantages import ScoredSample, to_samples
from nemo_rl.algorithms.checkpoints import Checkpointer
from nemo_rl.algorithms.deadline import Deadline
from nemo_rl.algorithms.metrics import StepMetrics
from nemo_rl.algorithms.update import Updater
from nemo_rl.config.schema.grpo import GrpoConfig
from nemo_rl.rollout.batches import Batches, RolloutBatch
from nemo_rl.rollout.dumps import DumpedBatches, Dumps
from nemo_rl.rollout.validation import Validation, Validator
from nemo_rl.runtime.recovery import Recovery
from nemo_rl.tracking.metrics import Metrics
from nemo_rl.tracking.status import StatusFile


@dataclass(frozen=True)
class Grpo:
    config: GrpoConfig
    batches: Batches | DumpedBatches
    dumps: Dumps
    tracing: Callable[[int], AbstractAsyncContextManager[None]]  # profiles the steps that the recipe names
    updater: Updater
    recovery: Recovery
    validator: Validator
    checkpoints: Checkpointer
    deadline: Deadline
    metrics: StepMetrics
    status: StatusFile

    async def run(self) -> None:
        step, logged = await self.resume()
        is_last = self._is_last(step) or self.validator.is_good_enough(logged)
        self.deadline.start_timing()

        while not (is_last or self.deadline.reached):
            batch = await self.generate(step + 1)
            if not batch.groups:  # the data ran out
                await self._validate_at_end(step, logged)
                break
            step += 1
            is_last = self._is_last(step)
            samples = self.score(batch)
            metrics = await self.train(step, batch, samples)
            validation = None
            try:
                self.checkpoints.note_metrics(self.metrics.so_far(metrics))
                await self.checkpoints.start_if_due(is_last or self.deadline.reached, self.deadline.exists)
                metrics |= await self.recovery.refit(version=step)
                validation = await self.validate(step, is_last)
            finally:  # the step has been trained, so it is logged whatever comes of the rest
                logged = self.metrics.log_step(step, batch, metrics, validation)
                self.checkpoints.note_metrics(logged, self._is_complete(step, is_last, logged))
            is_last = is_last or self.validator.is_good_enough(logged)
            is_last = is_last or self.deadline.is_near(self.checkpoints.save_seconds)
            self.status.update(step=step, longest_step_s=self.deadline.longest_step)

        with self.metrics.timer("checkpointing"):
            await self.checkpoints.save_last(in_a_hurry=self.deadline.was_signalled)

    async def generate(self, step: int) -> RolloutBatch:
        """Each episode gets its reward as soon as it ends, while the others are still being generated."""
        return await self.recovery.during(self.batches.next(step))

    def score(self, batch: RolloutBatch) -> list[ScoredSample]:
        with self.metrics.timer("advantage_calculation"):
            return to_samples(batch.groups, self.config)

    async def train(self, step: int, batch: RolloutBatch, samples: list[ScoredSample]) -> Metrics:
        rollout = self.metrics.of_rollouts(step, batch, samples)
        async with self.dumps.keeping(step, batch), self.tracing(step):
            with self.checkpoints.updating(step, batch.prompts_drawn):
                keep_batch = partial(self.dumps.keep, step, batch)
                return rollout | await self.updater.train(step, samples, batch.age(step), keep_batch)

    async def validate(self, step: int, is_last: bool) -> Validation | None:
        if not self.validator.is_due(step, is_last):
            return None
        return await self.recovery.during(self.deadline.unless_signalled(self.validator.for_training))

    async def resume(self) -> tuple[int, Metrics]:
        """The step that the run goes on from, which is 0 at the start, and that step's metrics."""
        progress = await self.checkpoints.resume()
        step, logged = progress.total_steps, progress.metrics or {}
        self.status.update(step=step)
        await self.recovery.start(version=step)
        self.dumps.writer.continue_after(step)
        if progress.is_complete:
            self.metrics.start(step, None if step else await self.validate(step, is_last=False))
        else:  # the run stopped before this step was validated
            validation = await self.validate(step, self._is_last(step))
            logged = self.metrics.start(step, validation, unfinished=logged)
            self.checkpoints.note_metrics(logged, self._is_complete(step, self._is_last(step), logged))
        return step, logged

    async def _validate_at_end(self, step: int, logged: Metrics) -> None:
        """Validates a step that turned out to be the last only after it was logged."""
        if step and not self._is_complete(step, True, logged) and (validation := await self.validate(step, True)):
            self.checkpoints.note_metrics(logged | self.metrics.log_validation(step, validation), is_complete=True)

    def _is_last(self, step: int) -> bool:
        return step >= self.config.max_num_steps or self.batches.exhausted

    def _is_complete(self, step: int, is_last: bool, logged: Metrics) -> bool:
        """Whether the step has had the validation that it is due, if any."""
        return "validation/reward" in logged or not self.validator.is_due(step, is_last)
