"""The driver's work on a batch before its update. A batch that is ready early gets it beside the step before."""

import asyncio
from dataclasses import dataclass

from nemo_rl.algorithms.advantages import ScoredSample, to_samples
from nemo_rl.algorithms.metrics import StepMetrics
from nemo_rl.algorithms.update import Updater
from nemo_rl.config.schema.grpo import OnlineConfig
from nemo_rl.rollout.batches import Batches, RolloutBatch
from nemo_rl.rollout.dumps import DumpedBatches
from nemo_rl.tracking.metrics import Metrics


@dataclass(frozen=True)
class ScoredBatch:
    batch: RolloutBatch
    samples: list[ScoredSample]
    metrics: Metrics


@dataclass
class Preparer:
    config: OnlineConfig
    batches: Batches | DumpedBatches
    updater: Updater
    metrics: StepMetrics
    _preparing: asyncio.Task[None] | None = None
    _ready: ScoredBatch | None = None

    def score(self, step: int, batch: RolloutBatch) -> ScoredBatch:
        """Turns rewards into advantages, unless that has been done, and begins to wait for the next step's batch."""
        scored, self._ready = self._ready or self._score(step, batch), None
        assert scored.batch == batch
        self._preparing = asyncio.create_task(self._prepare(step + 1))
        self._preparing.add_done_callback(lambda task: task.cancelled() or task.exception())  # `stop` may never come
        return scored

    def stop(self) -> None:
        """Comes before a step takes its batch. A failure on the way there is that step's."""
        if self._preparing and not self._preparing.cancel():
            self._preparing.result()

    async def _prepare(self, step: int) -> None:
        if batch := await self.batches.upcoming():
            self._ready = self._score(step, batch)
            self.updater.pack_ahead(self._ready.samples)

    def _score(self, step: int, batch: RolloutBatch) -> ScoredBatch:
        samples = to_samples(batch.groups, self.config)
        return ScoredBatch(batch, samples, self.metrics.of_rollouts(step, batch, samples))
