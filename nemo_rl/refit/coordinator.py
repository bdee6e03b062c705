"""The driver's side of a refit. It gives orders and compares checksums; no weight passes through it."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import ray

from nemo_rl.distributed.workers import RemoteWorker, call_all
from nemo_rl.models.table import Weight
from nemo_rl.refit.cargo import Cargo
from nemo_rl.refit.receiver import Connection
from nemo_rl.refit.routes import ITEM_BYTES, choose_outlets, find_holders, plan_routes
from nemo_rl.refit.transports import StoreAddress
from nemo_rl.refit.verification import Ledger


@dataclass(frozen=True)
class _Shipment:
    rounds: int
    size: int  # in bytes, of one copy
    ledger: Ledger


class WeightTransfer:
    def __init__(
        self,
        trainers: Sequence[RemoteWorker],
        engines: Sequence[RemoteWorker],
        shipments: dict[Cargo, _Shipment],
        colocated: bool,
    ) -> None:
        self._trainers, self._engines, self._shipments = trainers, engines, shipments
        self._transmitters = () if colocated else trainers

    @classmethod
    async def connect(
        cls,
        trainers: Sequence[RemoteWorker],
        engines: Sequence[RemoteWorker],
        cargoes: Mapping[Cargo, Sequence[Weight]],
        dtype: str,
        bucket_bytes: int,
        store: StoreAddress | None,
    ) -> "WeightTransfer":
        """`store` is where the two sides meet, or None if they are colocated."""
        holders = find_holders(await call_all(trainers, "holdings"))
        by_engine = await call_all(engines, "destinations")
        destinations = [destination for own in by_engine for destination in own]
        outlets = choose_outlets(destinations, await call_all(trainers, "device_identity"), colocated=store is None)
        routes, shipments = {}, {}
        # The buffer may have to hold the largest tensor anyway, and a round costs the same calls whatever its size.
        bucket_bytes = max(bucket_bytes, ITEM_BYTES[dtype] * max(weight.size for weight in cargoes[Cargo.MODEL]))
        for cargo, weights in cargoes.items():
            own = {weight.name: holders[weight.name] for weight in weights}
            routes[cargo] = plan_routes(weights, own, destinations, outlets, len(trainers), dtype, bucket_bytes)
            size = sum(weight.size * ITEM_BYTES["float32" if weight.float32 else dtype] for weight in weights)
            shipments[cargo] = _Shipment(routes[cargo].rounds, size, Ledger(weights, own, destinations))

        await call_all(trainers, "plan_refit", ray.put(routes))
        sources = [store] * len(trainers) if store else await call_all(trainers, "share_refit_buffer")
        connections = {
            d.name: Connection({cargo: r.deliveries[d.name].buckets for cargo, r in routes.items()}, sources[outlet])
            for d, outlet in zip(destinations, outlets, strict=True)
        }
        await asyncio.gather(
            call_all(trainers if store else (), "open_refit_links", store),
            *(
                e.call("connect", {d.name: connections[d.name] for d in own})
                for e, own in zip(engines, by_engine, strict=True)
            ),
        )
        return cls(trainers, engines, shipments, colocated=store is None)

    async def send(self, version: int) -> int:
        """The result is the bytes of one copy. Under LoRA, only the first refit carries the frozen base."""
        for cargo, shipment in self._shipments.items():
            beginning = call_all(self._engines, "begin_refit", cargo)
            sent = (await asyncio.gather(call_all(self._trainers, "checksums", cargo), beginning))[0]
            for round_ in range(shipment.rounds):
                await call_all(self._trainers, "stage", cargo, round_)
                sending = call_all(self._transmitters, "transmit", cargo, round_)
                await asyncio.gather(sending, call_all(self._engines, "receive", round_))
            shipment.ledger.verify(version, sent, await call_all(self._engines, "finish_refit", version))
        size = sum(shipment.size for shipment in self._shipments.values())
        if Cargo.ADAPTER in self._shipments:
            self._shipments = {Cargo.ADAPTER: self._shipments[Cargo.ADAPTER]}
        return size
