"""The driver's side of a refit. It gives orders and compares checksums; no weight passes through it."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nemo_rl.distributed.pickling import stored_once
from nemo_rl.distributed.process_group import StoreAddress
from nemo_rl.distributed.workers import RemoteWorker, call_all
from nemo_rl.models.table import Weight
from nemo_rl.refit.plan import ITEM_BYTES, choose_senders, find_holders, make_refit_plan
from nemo_rl.refit.receiver import Connection
from nemo_rl.refit.source import WeightSource
from nemo_rl.refit.target import WeightTarget
from nemo_rl.refit.verification import ChecksumVerifier
from nemo_rl.refit.weight_sets import WeightSet


@dataclass(frozen=True)
class _Transfer:
    rounds: int
    size: int  # in bytes, of one copy
    verifier: ChecksumVerifier


class WeightTransfer:
    def __init__(
        self,
        trainers: Sequence[RemoteWorker[WeightSource]],
        engines: Sequence[RemoteWorker[WeightTarget]],
        transfers: dict[WeightSet, _Transfer],
        colocated: bool,
    ) -> None:
        self._trainers, self._engines, self._transfers = trainers, engines, transfers
        self._transmitters = () if colocated else trainers

    @classmethod
    async def connect(
        cls,
        trainers: Sequence[RemoteWorker[WeightSource]],
        engines: Sequence[RemoteWorker[WeightTarget]],
        weight_sets: Mapping[WeightSet, Sequence[Weight]],
        dtype: str,
        bucket_bytes: int,
        store: StoreAddress | None,
    ) -> "WeightTransfer":
        """`store` is where the two sides meet, or None if they are colocated."""
        holders = find_holders(await call_all(trainers, WeightSource.shard_indices))
        by_engine = await call_all(engines, WeightTarget.destinations)
        destinations = [destination for own in by_engine for destination in own]
        senders = choose_senders(
            destinations, await call_all(trainers, WeightSource.device_identity), colocated=store is None
        )
        plans, transfers = {}, {}
        # The buffer may have to hold the largest tensor anyway, and a round costs the same calls whatever its size.
        bucket_bytes = max(
            bucket_bytes, ITEM_BYTES[dtype] * max(weight.size for weight in weight_sets[WeightSet.MODEL])
        )
        for weight_set, weights in weight_sets.items():
            own = {weight.name: holders[weight.name] for weight in weights}
            plans[weight_set] = make_refit_plan(weights, own, destinations, senders, len(trainers), dtype, bucket_bytes)
            size = sum(weight.size * ITEM_BYTES["float32" if weight.float32 else dtype] for weight in weights)
            transfers[weight_set] = _Transfer(
                plans[weight_set].rounds, size, ChecksumVerifier(weights, own, destinations)
            )

        await call_all(trainers, WeightSource.plan_refit, stored_once(plans))
        sources = [store] * len(trainers) if store else await call_all(trainers, WeightSource.share_refit_buffer)
        connections = {
            d.name: Connection(
                {weight_set: r.deliveries[d.name].buckets for weight_set, r in plans.items()}, sources[sender]
            )
            for d, sender in zip(destinations, senders, strict=True)
        }
        await asyncio.gather(
            *(trainer.call(WeightSource.open_refit_links, store) for trainer in trainers if store),
            *(
                e.call(WeightTarget.connect, {d.name: connections[d.name] for d in own})
                for e, own in zip(engines, by_engine, strict=True)
            ),
        )
        return cls(trainers, engines, transfers, colocated=store is None)

    async def send(self, version: int) -> int:
        """The result is the bytes of one copy. Under LoRA, only the first refit carries the frozen base."""
        for weight_set, transfer in self._transfers.items():
            beginning = call_all(self._engines, WeightTarget.begin_refit, weight_set)
            sent = (await asyncio.gather(call_all(self._trainers, WeightSource.checksums, weight_set), beginning))[0]
            for round_ in range(transfer.rounds):
                await call_all(self._trainers, WeightSource.stage, weight_set, round_)
                sending = call_all(self._transmitters, WeightSource.transmit, weight_set, round_)
                await asyncio.gather(sending, call_all(self._engines, WeightTarget.receive, round_))
            transfer.verifier.verify(version, sent, await call_all(self._engines, WeightTarget.finish_refit, version))
        size = sum(transfer.size for transfer in self._transfers.values())
        if WeightSet.ADAPTER in self._transfers:
            self._transfers = {WeightSet.ADAPTER: self._transfers[WeightSet.ADAPTER]}
        return size
