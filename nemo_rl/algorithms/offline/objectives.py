"""What differs between SFT, DPO and a reward model: the samples that rows become, and the loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from nemo_rl.algorithms.offline.reference import ReferenceLogprobs
from nemo_rl.config.schema.offline import DpoConfig
from nemo_rl.data.offline_stream import Encoded
from nemo_rl.losses.interface import Loss
from nemo_rl.losses.offline import BradleyTerryLoss, DpoLoss, SftLoss
from nemo_rl.records.pairs import paired, scored_at_end
from nemo_rl.records.trajectory import Sample


class OfflineObjective(ABC):
    validation_loss = "loss"  # the metric's name

    @abstractmethod
    async def samples(self, rows: Sequence[Encoded]) -> list[Sample]: ...

    @abstractmethod
    def loss(self, count: int) -> Loss:
        """The loss as a mean over `count` tokens or pairs."""

    def count(self, rows: Sequence[Encoded]) -> int:
        return len(rows)


@dataclass(frozen=True)
class Sft(OfflineObjective):
    mtp_weight: float
    validation_loss = "val_loss"

    async def samples(self, rows: Sequence[Encoded]) -> list[Sample]:
        return [sample for row in rows for sample in row.samples]

    def loss(self, count: int) -> Loss:
        return SftLoss(count, self.mtp_weight)

    def count(self, rows: Sequence[Encoded]) -> int:
        return sum(int(sample.loss_mask.sum()) for row in rows for sample in row.samples)


@dataclass(frozen=True)
class Dpo(OfflineObjective):
    config: DpoConfig
    reference: ReferenceLogprobs

    async def samples(self, rows: Sequence[Encoded]) -> list[Sample]:
        samples = zip(paired([row.samples for row in rows]), await self.reference.of(rows), strict=True)
        return [sample.with_columns(reference=logprob) for sample, logprob in samples]

    def loss(self, count: int) -> Loss:
        return DpoLoss(self.config, count)


class RewardModel(OfflineObjective):
    async def samples(self, rows: Sequence[Encoded]) -> list[Sample]:
        return list(map(scored_at_end, paired([row.samples for row in rows])))

    def loss(self, count: int) -> Loss:
        return BradleyTerryLoss(count)
