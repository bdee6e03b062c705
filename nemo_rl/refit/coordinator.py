"""The driver's side of a refit. It calls each worker once and compares checksums; no weight passes through it."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nemo_rl.distributed.pickling import stored_once
from nemo_rl.distributed.process_group import StoreAddress
from nemo_rl.distributed.workers import RemoteWorker, call_all
from nemo_rl.models.quantised import ITEM_BYTES, Quantisation
from nemo_rl.models.table import Weight
from nemo_rl.refit.encoding import RefitEncoding
from nemo_rl.refit.plan import choose_senders, find_holders
from nemo_rl.refit.receiver import Connection, rounds_per_call
from nemo_rl.refit.routing import make_refit_plan
from nemo_rl.refit.sender import SenderReport, Transport
from nemo_rl.refit.shared_folder import SharedFolder
from nemo_rl.refit.source import WeightSource
from nemo_rl.refit.table import Inventory
from nemo_rl.refit.target import WeightTarget
from nemo_rl.refit.verification import Acknowledgement, ChecksumVerifier
from nemo_rl.refit.weight_sets import WeightSet

logger = logging.getLogger(__name__)

_NO_SAVING = 0.9  # of a full refit


@dataclass(frozen=True)
class _Transfer:
    rounds: int
    size: int  # the bytes of one copy
    verifier: ChecksumVerifier


@dataclass
class WeightTransfer:
    _trainers: Sequence[RemoteWorker[WeightSource]]
    _engines: Sequence[RemoteWorker[WeightTarget]]
    _transfers: dict[WeightSet, _Transfer]
    _sends_deltas: bool
    _large_deltas: int = 0  # the first is always whole

    @classmethod
    async def connect(
        cls,
        trainers: Sequence[RemoteWorker[WeightSource]],
        engines: Sequence[RemoteWorker[WeightTarget]],
        weight_sets: Mapping[WeightSet, Sequence[Weight]],
        dtype: str,
        bucket_bytes: int,
        store: StoreAddress | SharedFolder | None,
        sends_deltas: bool = False,
        quantisation: Quantisation | None = None,
        powers_of_two: bool = False,
    ) -> "WeightTransfer":
        """Plans the refits and opens the transports. The two sides meet at `store`, which is None if colocated."""
        holdings, by_engine = await asyncio.gather(
            call_all(trainers, WeightSource.holdings), call_all(engines, WeightTarget.destinations)
        )
        devices, parts = zip(*holdings, strict=True)
        holders, destinations = find_holders(parts), [destination for workers in by_engine for destination in workers]
        senders = choose_senders(destinations, devices, colocated=store is None)
        # The buffer may have to hold the largest tensor anyway, and fewer rounds are faster.
        buffer_bytes = max(2 * bucket_bytes, ITEM_BYTES[dtype] * max(w.size for w in weight_sets[WeightSet.MODEL]))
        powers_of_two |= any(destination.needs_powers_of_two for destination in destinations)
        tensors, plans, transfers = {}, {}, {}
        for key, unencoded in weight_sets.items():
            encoding = RefitEncoding.of(unencoded, holders, dtype, quantisation, powers_of_two)
            inventory = Inventory(*encoding.tensors(unencoded, holders), destinations, len(trainers), dtype)
            tensors[key] = inventory.table, encoding
            plans[key] = plan = make_refit_plan(inventory, senders, buffer_bytes, colocated=store is None)
            transfers[key] = _Transfer(plan.rounds, int(inventory.tensor_bytes.sum()), ChecksumVerifier(inventory))

        calls, shared, transport = [], stored_once(tensors), Transport(store, sends_deltas)
        for rank, trainer in enumerate(trainers):
            own = {key: plan.by_rank[rank] for key, plan in plans.items()}
            calls.append(trainer.call(WeightSource.plan_refit, shared, own, transport, trainer.address))
        connections = {}
        for name, endpoint in (item for endpoints in await asyncio.gather(*calls) for item in endpoints.items()):
            deliveries = {key: (tensors[key][0], plan.deliveries[name]) for key, plan in plans.items()}
            connections[name] = Connection(deliveries, endpoint, sends_deltas)
        connecting = (
            engine.call(WeightTarget.connect, {worker.name: connections[worker.name] for worker in workers})
            for engine, workers in zip(engines, by_engine, strict=True)
        )
        await asyncio.gather(*connecting)
        return cls(trainers, engines, transfers, sends_deltas)

    async def send(self, version: int) -> dict[str, float]:
        """Runs one refit, and returns its sizes as metrics. Under LoRA, only the first carries the frozen base."""
        return await (await self.start(version))

    async def start(self, version: int) -> asyncio.Task[dict[str, float]]:
        """Returns once the weights have left the trainers. The task is the rest of the refit."""
        reports: list[SenderReport] = []
        *earlier, last = self._transfers
        for weight_set in earlier:
            reports += await self._verify(version, weight_set, *await self._hand_over(version, weight_set))
        handed_over = await self._hand_over(version, last)

        async def finish() -> dict[str, float]:
            metrics = self._metrics(reports + await self._verify(version, last, *handed_over))
            if WeightSet.ADAPTER in self._transfers:
                self._transfers = {WeightSet.ADAPTER: self._transfers[WeightSet.ADAPTER]}
            return metrics

        return asyncio.create_task(finish())

    async def _hand_over(
        self, version: int, weight_set: WeightSet
    ) -> tuple[list[SenderReport], asyncio.Future[list[Acknowledgement]]]:
        rounds = range(0, self._transfers[weight_set].rounds, rounds_per_call(self._sends_deltas))
        sending = asyncio.ensure_future(call_all(self._trainers, WeightSource.send_refit, weight_set))
        loading = asyncio.ensure_future(call_all(self._engines, WeightTarget.take_refit, weight_set, rounds, version))
        for calls in (sending, loading):  # one failure is enough to report
            calls.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([sending, loading], return_when=asyncio.FIRST_COMPLETED)
        if loading.done():
            loading.result()  # a sender would go on waiting for an engine that has failed
        return await sending, loading

    async def _verify(
        self,
        version: int,
        weight_set: WeightSet,
        reports: list[SenderReport],
        loading: asyncio.Future[list[Acknowledgement]],
    ) -> list[SenderReport]:
        self._transfers[weight_set].verifier.verify(version, [report.checksums for report in reports], await loading)
        return reports

    def _metrics(self, reports: list[SenderReport]) -> dict[str, float]:
        metrics: dict[str, float] = {"refit_bytes": sum(transfer.size for transfer in self._transfers.values())}
        if self._sends_deltas:
            moved = sum(report.delta_bytes for report in reports)
            share = moved / sum(report.full_bytes for report in reports)
            metrics |= {"refit_delta_bytes": moved, "refit_delta_share": share}
            self._warn_once_of(share)
        return metrics

    def _warn_once_of(self, share: float) -> None:
        self._large_deltas += share > _NO_SAVING
        if share > _NO_SAVING and self._large_deltas == 2:
            cause = "This delta was %.0f%% of a full refit, as the step changed most weights."
            logger.warning(f"{cause} At this learning rate, turn policy.generation.delta_refit off.", 100 * share)
