"""A worker that a refit can give weights to. Every engine is one."""

from abc import ABC, abstractmethod

from nemo_rl.distributed.actor import Worker
from nemo_rl.refit.plan import Destination
from nemo_rl.refit.receiver import Connection
from nemo_rl.refit.verification import Acknowledgement
from nemo_rl.refit.weight_sets import WeightSet


class WeightTarget(Worker, ABC):
    @abstractmethod
    async def destinations(self) -> list[Destination]: ...

    @abstractmethod
    async def connect(self, connections: dict[str, Connection]) -> None: ...

    async def take_refit(self, weight_set: WeightSet, first_rounds: range, version: int) -> Acknowledgement:
        await self.begin_refit(weight_set)
        for round_ in first_rounds:
            await self.receive(round_)
        return await self.finish_refit(version)

    @abstractmethod
    async def begin_refit(self, weight_set: WeightSet) -> None: ...

    @abstractmethod
    async def receive(self, round_: int) -> None:
        """Loads the buckets of `rounds_per_call` rounds, from this one on. It must not block the event loop."""

    @abstractmethod
    async def finish_refit(self, version: int) -> Acknowledgement: ...
