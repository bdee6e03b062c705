"""The one loop. Variants change what it is handed, not the loop."""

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
        step, metrics = await self.checkpoints.resume()
        self.status.update(step=step)
        await self.refit.start(version=step)
        self.dumps.writer.continue_after(step)
        self.report.start(step, await self.refit.meanwhile(self.validator.at_start(step)))
        self.deadline.start_timing()

        is_last = step >= self.config.max_num_steps or self.validator.is_good_enough(metrics)
        while not is_last and (batch := await self.refit.meanwhile(self.batches.next(step + 1))).groups:
            step += 1
            is_last = step == self.config.max_num_steps or self.batches.exhausted
            with self.report.timer("advantage_calculation"):
                samples = to_samples(batch.groups, self.config)
            async with self.dumps.keeping(step, batch), self.traces.recording(step):
                update = await self.updater.train(step, samples, batch.age(step), partial(self.dumps.keep, step, batch))
            await self.checkpoints.start_if_due(step, is_last, self.deadline.exists)
            update |= await self.refit(version=step)
            validation = await self.refit.meanwhile(self.validator.if_due(step, is_last))
            metrics = self.report.step(step, batch, samples, update, validation)
            await self.checkpoints.finish_step(step, batch.prompts_drawn, metrics)
            is_last = is_last or self.validator.is_good_enough(metrics)
            is_last = is_last or self.deadline.is_near(self.checkpoints.save_seconds)
            self.status.update(step=step, longest_step_s=self.deadline.longest_step)

        with self.report.timer("checkpointing"):
            await self.checkpoints.save_last()
