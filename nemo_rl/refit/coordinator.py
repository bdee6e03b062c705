"""The driver's side of a refit. It gives orders and compares checksums; no weight passes through it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import ray

from nemo_rl.distributed.workers import RemoteWorker, call_all
from nemo_rl.models.table import Weight
from nemo_rl.refit.receiver import Connection
from nemo_rl.refit.routes import choose_outlets, find_holders, plan_routes
from nemo_rl.refit.transports import StoreAddress
from nemo_rl.refit.verification import Ledger


@dataclass(frozen=True)
class WeightTransfer:
    trainers: Sequence[RemoteWorker]
    engines: Sequence[RemoteWorker]
    rounds: int
    ledger: Ledger

    @classmethod
    async def connect(
        cls,
        trainers: Sequence[RemoteWorker],
        engines: Sequence[RemoteWorker],
        weights: Sequence[Weight],
        dtype: str,
        bucket_bytes: int,
        store: StoreAddress | None,
    ) -> "WeightTransfer":
        """`store` is where the two sides meet, or None if they are colocated."""
        holders = find_holders(await call_all(trainers, "holdings"))
        by_engine = await call_all(engines, "destinations")
        destinations = [destination for own in by_engine for destination in own]
        outlets = choose_outlets(destinations, await call_all(trainers, "device_identity"), colocated=store is None)
        routes = plan_routes(weights, holders, destinations, outlets, len(trainers), dtype, bucket_bytes)

        await call_all(trainers, "plan_refit", ray.put(routes))
        sources = [store] * len(trainers) if store else await call_all(trainers, "share_refit_buffer")
        connections = {name: Connection(d.buckets, sources[d.outlet]) for name, d in routes.deliveries.items()}
        await asyncio.gather(
            call_all(trainers if store else (), "open_refit_links", store),
            *(
                e.call("connect", {d.name: connections[d.name] for d in own})
                for e, own in zip(engines, by_engine, strict=True)
            ),
        )
        return cls(trainers, engines, routes.rounds, Ledger(weights, holders, destinations))

    async def send(self, version: int) -> None:
        sent = await call_all(self.trainers, "checksums")
        await call_all(self.engines, "begin_refit")
        for round_ in range(self.rounds):
            await call_all(self.trainers, "stage", round_)
            await asyncio.gather(call_all(self.trainers, "transmit", round_), call_all(self.engines, "receive", round_))
        self.ledger.verify(version, sent, await call_all(self.engines, "finish_refit", version))
