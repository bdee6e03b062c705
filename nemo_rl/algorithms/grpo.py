"""The one loop. Variants change what it is handed, not the loop."""

from dataclasses import dataclass

from nemo_rl.algorithms.advantages import to_samples
from nemo_rl.algorithms.batches import Batches
from nemo_rl.algorithms.refit import Refit
from nemo_rl.algorithms.report import Report
from nemo_rl.algorithms.update import Updater
from nemo_rl.algorithms.validation import Validator
from nemo_rl.config.schema.grpo import GrpoConfig


@dataclass(frozen=True)
class Grpo:
    config: GrpoConfig
    batches: Batches
    updater: Updater
    refit: Refit
    validator: Validator
    report: Report

    async def run(self) -> None:
        await self.refit(version=0)
        self.report.start(0, await self.validator.if_due(0, is_last=False))

        for step in range(1, self.config.max_num_steps + 1):
            batch = await self.batches.next()
            if not batch.groups:
                return
            with self.report.timer("advantage_calculation"):
                samples = to_samples(batch.groups, self.config)
            update = await self.updater.train(step, samples)
            update |= await self.refit(version=step)

            is_last = step == self.config.max_num_steps or self.batches.exhausted
            validation = await self.validator.if_due(step, is_last)
            self.report.step(step, batch, samples, update, validation)
            if is_last or self.validator.is_good_enough(validation):
                return
