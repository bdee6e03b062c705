"""The online loop. Variants such as DAPO or distillation change what it is handed, not the loop."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial

from nemo_rl.algorithms.checkpoints import Checkpointer
from nemo_rl.algorithms.deadline import Deadline
from nemo_rl.algorithms.dumper import Dumper
from nemo_rl.algorithms.metrics import StepMetrics
from nemo_rl.algorithms.mismatch.meter import MismatchMeter
from nemo_rl.algorithms.preparation import Preparer, ScoredBatch
from nemo_rl.algorithms.report import StepReport
from nemo_rl.algorithms.update import Updater
from nemo_rl.config.schema.grpo import OnlineConfig
from nemo_rl.rollout.batches import Batches, RolloutBatch
from nemo_rl.rollout.dumps import DumpedBatches
from nemo_rl.rollout.validation import Validation, Validator
from nemo_rl.runtime.proof import Proof
from nemo_rl.runtime.recovery import Recovery
from nemo_rl.tracking.metrics import Metrics
from nemo_rl.tracking.phases import in_phase
from nemo_rl.tracking.status import StatusFile


@dataclass(frozen=True)
class Grpo:
    config: OnlineConfig
    batches: Batches | DumpedBatches
    preparer: Preparer
    dumps: Dumper
    mismatch: MismatchMeter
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
        is_done = self._is_last(step) or self.validator.is_good_enough(logged)
        self.deadline.start_timing()

        async with self.recovery.proving_every_refit():  # each beside the next step, before that changes a weight
            while not (is_done or self.deadline.reached):
                batch = await self.generate(step + 1)
                if not batch.groups:  # the data ran out
                    await self._validate_at_end(step, logged)
                    break
                step += 1
                scored = self.score(step, batch)
                metrics = await self.train(step, scored)
                proof = validation = None
                try:
                    await self.start_saving(step, metrics)
                    proof = await self.recovery.refit(version=step)  # weight sync, which also replaces failed engines
                    validation = await self.validate(step)
                finally:  # the step has been trained, so it is logged whatever comes of the rest
                    logged = self.log(self.metrics.end_step(step, batch, scored.samples, metrics, validation), proof)
                is_done = self._is_last(step) or self.validator.is_good_enough(logged)
                is_done = is_done or self.deadline.is_near(self.checkpoints.save_seconds)
                self.status.update(longest_step_s=self.deadline.longest_step)

        with self.metrics.timer("checkpointing"):
            await self.checkpoints.save_last(in_a_hurry=self.deadline.was_signalled)

    async def generate(self, step: int) -> RolloutBatch:
        """Each episode gets its reward as soon as it ends, while the others are still being generated."""
        self.preparer.stop()
        return await self.recovery.replacing_failed_engines(self.batches.next(step))

    def score(self, step: int, batch: RolloutBatch) -> ScoredBatch:
        """Turns rewards into advantages."""
        with self.metrics.timer("advantage_calculation"):
            return self.preparer.score(step, batch)

    async def train(self, step: int, scored: ScoredBatch) -> Metrics:
        """The updater computes the old and the reference log-probabilities, and then the step's updates."""
        batch, samples = scored.batch, scored.samples
        causes = await self.mismatch.metrics_if_due(step, batch)
        async with self.dumps.dumping_if_needed(step, batch), self.tracing(step):
            with self.checkpoints.updating(step, batch.prompts_drawn):
                dump_batch = partial(self.dumps.dump, step, batch)
                return scored.metrics | causes | await self.updater.train(step, samples, batch.age(step), dump_batch)

    async def start_saving(self, step: int, metrics: Metrics) -> None:
        """A save starts before the refit, while the policy has the devices. Validation's metrics are added later."""
        self.checkpoints.note_metrics(self.metrics.before_refit(metrics))
        await self.checkpoints.start_if_due(self._is_last(step) or self.deadline.reached, self.deadline.has_time_limit)

    async def validate(self, step: int) -> Validation | None:
        if not self.validator.is_due(step, self._is_last(step)):
            return None
        validation = await self.recovery.replacing_failed_engines(self.deadline.unless_signalled(self.validator.run))
        await self.recovery.prove()
        return validation

    def log(self, report: StepReport, proof: Proof | None) -> Metrics:
        """The step is logged when its refit's proof ends. The result gets the proof's metrics then."""
        is_validated = self._is_validated(report.step, report.metrics)

        def note() -> None:
            self.checkpoints.note_metrics(report.metrics, is_validated)
            self.status.update(step=report.step)

        report.log_after(proof, then=note)
        return report.metrics

    async def resume(self) -> tuple[int, Metrics]:
        """The step that the run goes on from, which is 0 at the start, and that step's metrics."""
        progress = await self.checkpoints.resume()
        step, logged = progress.total_steps, progress.metrics or {}
        self.status.update(step=step)
        await self.recovery.start(version=step)
        self.dumps.writer.continue_after(step)
        if progress.is_complete:
            self.metrics.start(step, await self._validate_at_start() if self.checkpoints.is_new_run else None)
        else:  # the run stopped before this step was validated
            logged = self.metrics.start(step, await self.validate(step), unfinished=logged)
            self.checkpoints.note_metrics(logged, self._is_validated(step, logged))
        return step, logged

    async def _validate_at_start(self) -> Validation | None:
        """A branch starts at its parent's step, and validates there as any new run does at step 0."""
        if not self.validator.is_due(0, is_last=False):
            return None
        return await in_phase("validating the starting weights", self.validate(0))

    async def _validate_at_end(self, step: int, logged: Metrics) -> None:
        """Validates a step that turned out to be the last only after it was logged."""
        if step and not self._is_validated(step, logged) and (validation := await self.validate(step)):
            self.checkpoints.note_metrics(logged | self.metrics.log_validation(step, validation), is_complete=True)

    def _is_last(self, step: int) -> bool:
        return step >= self.config.max_num_steps or self.batches.exhausted

    def _is_validated(self, step: int, logged: Metrics) -> bool:
        """Also true of a step that is due no validation."""
        return "validation/reward" in logged or not self.validator.is_due(step, self._is_last(step))
