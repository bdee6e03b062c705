"""An offline step's one optimizer update."""

from collections.abc import Sequence
from dataclasses import asdict

from nemo_rl.algorithms.base_updater import BaseUpdater
from nemo_rl.algorithms.offline.objectives import OfflineObjective
from nemo_rl.config import Config
from nemo_rl.data.offline_stream import Encoded
from nemo_rl.data.rows import some
from nemo_rl.distributed.supervisor import uninterrupted
from nemo_rl.records.sampling import Sampling
from nemo_rl.runtime.worker_groups import WorkerGroups
from nemo_rl.tracking.metrics import Metrics
from nemo_rl.tracking.timer import Timer


class OfflineUpdater(BaseUpdater):
    def __init__(self, config: Config, workers: WorkerGroups, objective: OfflineObjective, timer: Timer) -> None:
        super().__init__(config, workers, timer)
        self._objective = objective

    async def train(self, step: int, rows: Sequence[Encoded]) -> Metrics:
        """Ctrl-C waits for it, so that the step can be saved."""
        return await uninterrupted(self._train(step, rows))

    async def _train(self, step: int, rows: Sequence[Encoded]) -> Metrics:
        with self.timer("training_prep"):
            samples = await self._objective.samples(rows)
            loss = self._objective.loss(self._objective.count(rows))
        with self.timer("policy_training"):
            statistics = (await self.workers.policy.forward_backward(samples, Sampling(), loss)).statistics
            self.updates_left = 1
            places = [row.row.place for row in rows]
            update = await self.apply(step, statistics["loss"], lambda: f"Its rows are {some(places, 64)}.")
        counts = {
            "num_valid_samples": len(rows),
            "global_valid_seqs": len(samples),
            "global_valid_toks": sum(int(sample.loss_mask.sum()) for sample in samples),
            "total_num_tokens": sum(len(s.prompt) + len(s.response) for row in rows for s in row.samples),
        }
        return statistics | counts | (asdict(update) if update else {"skipped_updates": 1})
