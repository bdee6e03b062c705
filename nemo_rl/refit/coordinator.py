"""The driver's side of a refit. The driver calls the workers and compares checksums; no weight passes through it."""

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
from nemo_rl.refit.plan import choose_senders, dtype_of, find_holders, make_refit_plan
from nemo_rl.refit.receiver import Connection
from nemo_rl.refit.shared_folder import SharedFolder
from nemo_rl.refit.source import Traffic, WeightSource
from nemo_rl.refit.target import WeightTarget
from nemo_rl.refit.verification import ChecksumVerifier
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
    _transmitters: Sequence[RemoteWorker[WeightSource]]  # the trainers, unless they share memory with the engines
    _sends_deltas: bool
    _through_folder: bool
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
        holders = find_holders(await call_all(trainers, WeightSource.shard_indices))
        by_engine = await call_all(engines, WeightTarget.destinations)
        destinations = [destination for workers in by_engine for destination in workers]
        devices = await call_all(trainers, WeightSource.device_identity)
        senders = choose_senders(destinations, devices, colocated=store is None)
        # The buffer may have to hold the largest tensor anyway, and a round costs the same calls whatever its size.
        bucket_bytes = max(bucket_bytes, ITEM_BYTES[dtype] * max(w.size for w in weight_sets[WeightSet.MODEL]))
        powers_of_two |= any(destination.needs_powers_of_two for destination in destinations)
        plans, encodings, transfers = {}, {}, {}
        for weight_set, unencoded in weight_sets.items():
            encodings[weight_set] = encoding = RefitEncoding.of(unencoded, holders, dtype, quantisation, powers_of_two)
            weights, held = encoding.tensors(unencoded, holders)
            plan = make_refit_plan(weights, held, destinations, senders, len(trainers), dtype, bucket_bytes)
            size = sum(weight.size * ITEM_BYTES[dtype_of(weight, dtype)] for weight in weights)
            plans[weight_set] = plan
            transfers[weight_set] = _Transfer(plan.rounds, size, ChecksumVerifier(weights, held, destinations))

        await call_all(trainers, WeightSource.plan_refit, stored_once(plans), stored_once(encodings))
        sources = [store] * len(trainers) if store else await call_all(trainers, WeightSource.share_refit_buffer)
        connections = {
            d.name: Connection(
                {key: plan.deliveries[d.name].buckets for key, plan in plans.items()}, sources[sender], sends_deltas
            )
            for d, sender in zip(destinations, senders, strict=True)
        }
        calls = [trainer.call(WeightSource.open_refit_links, store) for trainer in trainers if store]
        for engine, workers in zip(engines, by_engine, strict=True):
            calls.append(engine.call(WeightTarget.connect, {d.name: connections[d.name] for d in workers}))
        await asyncio.gather(*calls)
        return cls(
            trainers,
            engines,
            transfers,
            () if store is None else trainers,
            sends_deltas,
            isinstance(store, SharedFolder),
        )

    async def send(self, version: int) -> dict[str, float]:
        """Runs one refit, and returns its sizes as metrics. Under LoRA, only the first carries the frozen base."""
        return await (await self.start(version))

    async def start(self, version: int) -> asyncio.Task[dict[str, float]]:
        """Returns once the weights have left the trainers. The task is the rest of the refit."""
        traffic: list[Traffic] = []
        for weight_set, transfer in self._transfers.items():
            beginning = call_all(self._engines, WeightTarget.begin_refit, weight_set)
            sent = (await asyncio.gather(call_all(self._trainers, WeightSource.checksums, weight_set), beginning))[0]
            for round_ in range(transfer.rounds):
                await call_all(self._trainers, WeightSource.stage, weight_set, round_)
                if self._sends_deltas:
                    traffic += await self._send_delta(weight_set, round_)
                    continue
                sending = call_all(self._transmitters, WeightSource.transmit, weight_set, round_)
                await asyncio.gather(sending, call_all(self._engines, WeightTarget.receive, round_))
            if weight_set is not list(self._transfers)[-1]:
                await self._verify(version, transfer, sent)
        return asyncio.create_task(self._finish(version, transfer, sent, traffic))

    async def _verify(self, version: int, transfer: _Transfer, sent: list[dict[str, list[int]]]) -> None:
        transfer.verifier.verify(version, sent, await call_all(self._engines, WeightTarget.finish_refit, version))

    async def _finish(
        self, version: int, last: _Transfer, sent: list[dict[str, list[int]]], traffic: list[Traffic]
    ) -> dict[str, float]:
        await self._verify(version, last, sent)
        metrics: dict[str, float] = {"refit_bytes": sum(transfer.size for transfer in self._transfers.values())}
        if self._sends_deltas:
            moved = sum(own.sent for own in traffic)
            metrics |= {"refit_delta_bytes": moved, "refit_delta_share": moved / sum(own.full for own in traffic)}
            self._warn_once_of(metrics["refit_delta_share"])
        if WeightSet.ADAPTER in self._transfers:
            self._transfers = {WeightSet.ADAPTER: self._transfers[WeightSet.ADAPTER]}
        return metrics

    def _warn_once_of(self, share: float) -> None:
        self._large_deltas += share > _NO_SAVING
        if share > _NO_SAVING and self._large_deltas == 2:
            cause = "This delta was %.0f%% of a full refit, as the step changed most weights."
            logger.warning(f"{cause} At this learning rate, turn policy.generation.delta_refit off.", 100 * share)

    async def _send_delta(self, weight_set: WeightSet, round_: int) -> list[Traffic]:
        sending = call_all(self._transmitters, WeightSource.transmit_delta, weight_set, round_)
        if not self._through_folder:
            return (await asyncio.gather(sending, call_all(self._engines, WeightTarget.receive, round_)))[0]
        traffic = await sending  # first, since a file system may remember that a file was missing
        await call_all(self._engines, WeightTarget.receive, round_)
        return traffic
