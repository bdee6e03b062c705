"""The loss on held-out rows, over all of them and for each data set."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

from nemo_rl.algorithms.offline.objectives import OfflineObjective
from nemo_rl.config.schema.offline import OfflineConfig
from nemo_rl.data.offline_stream import Encoded
from nemo_rl.policy.group import Policy
from nemo_rl.records.sampling import Sampling
from nemo_rl.tracking.metrics import Metrics, under
from nemo_rl.tracking.timer import Timer


@dataclass(frozen=True)
class OfflineValidator:
    config: OfflineConfig
    rows: Sequence[Encoded]
    dropped: int
    objective: OfflineObjective
    policy: Policy
    timer: Timer

    def is_due(self, step: int, is_last: bool) -> bool:
        return bool(self.rows) and self.config.validates(step, is_last)

    async def run(self) -> Metrics:
        by_dataset = defaultdict[str, list[Encoded]](list)
        for row in self.rows:
            by_dataset[row.row.dataset].append(row)
        totals, metrics = Counter[str](), Metrics()
        with self.timer("total_validation_time"):
            for name, rows in sorted(by_dataset.items()):
                sums = await self._sums(rows)
                totals.update(sums)
                metrics |= under(f"dataset/{name}", self._means(sums, rows))
        metrics = self._means(totals, self.rows) | {"dropped_rows": self.dropped} | metrics
        return under("validation", metrics) | under("timing/validation", self.timer.take())

    async def _sums(self, rows: Sequence[Encoded]) -> Counter[str]:
        sums = Counter[str]()
        for part in batched(rows, self.config.val_global_batch_size):
            samples = await self.objective.samples(part)
            sums.update((await self.policy.evaluate(samples, Sampling(), self.objective.loss(1))).statistics)
        return sums

    def _means(self, sums: Counter[str], rows: Sequence[Encoded]) -> Metrics:
        count = self.objective.count(rows)
        means = {name: total / count for name, total in sums.items()}
        return {self.objective.validation_loss: means.pop("loss")} | means | {"rows": len(rows)}
