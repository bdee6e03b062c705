"""One Ray actor that plays every rank and engine in scale.py's refits. All weights are zero."""

import asyncio
import pickle
import time
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.simulated import engine_workers, policy_parts
from nemo_rl.config import Config
from nemo_rl.distributed.actor import RayActor, Worker
from nemo_rl.distributed.process_group import Membership, StoreAddress
from nemo_rl.distributed.threads import in_thread
from nemo_rl.distributed.workers import RemoteWorker
from nemo_rl.models.table import Weight
from nemo_rl.planning.plan import Plan
from nemo_rl.refit.checksum import PieceChecksums, checksums, digests
from nemo_rl.refit.plan import ShardIndex
from nemo_rl.refit.receiver import Receipt, Receiver
from nemo_rl.refit.sender import SenderReport
from nemo_rl.refit.source import WeightSource
from nemo_rl.refit.transports import SenderAddress
from nemo_rl.refit.verification import Acknowledgement
from nemo_rl.refit.weight_sets import WeightSet

CPU, MODEL = torch.device("cpu"), WeightSet.MODEL


class SimulatedWorker(RemoteWorker[Any]):
    def __init__(self, host: RemoteWorker[Any], kind: str, number: int) -> None:
        super().__init__(f"{kind} {number}", host._actor, host._device, host._log, host._timeout)
        self._number = number

    def _send(self, method: Callable[..., Any], *args: Any) -> Any:
        return super()._send(RayActor.call, Cluster.play.__name__, self._number, *args)


class Rank(WeightSource):
    def __init__(self, member: Membership, parts: dict[str, ShardIndex], weights: dict[str, Weight]) -> None:
        super().__init__(member, CPU)
        self._parts, self._tensors = parts, {}
        for name, part in parts.items():
            whole = torch.empty(weights[name].shape, device="meta")
            self._tensors[name] = torch.zeros(whole.chunk(part.count, weights[name].split or 0)[0].shape).bfloat16()

    def shard_indices(self) -> dict[str, ShardIndex]:
        return self._parts

    def tensor(self, name: str) -> torch.Tensor:
        return self._tensors[name]


class Cluster(Worker):
    def __init__(self, config: Config, plan: Plan, weights: list[Weight], store: StoreAddress | None) -> None:
        dist.all_to_all_single = lambda incoming, *_: incoming.zero_()
        self._weights, self._parts = {weight.name: weight for weight in weights}, policy_parts(plan, weights)
        self._workers, self._per_engine = engine_workers(config, plan), plan.engines.engine_ranks
        self._store, self._server = store, store and store.serve()
        self._real: dict[int, Rank] = {}
        self._receivers: dict[str, Receiver | None] = {}
        self._held, self._received, self._most = {}, {}, 0
        self._seconds, self._pickled = Counter[tuple[str, object]](), 0
        # An engine has about as many parameters as the table has entries without its experts.
        self._parameters = [(w.name, torch.zeros(8)) for w in weights if not w.expert]
        self._blocks = digests((name, -(2**62)) for name, _ in self._parameters)

    def take_costs(self) -> tuple[dict[str, float], int]:
        """The busiest rank's and worker's seconds, and the pickled bytes, since the last call."""
        costs = {kind: seconds for (kind, _), seconds in reversed(self._seconds.most_common())}, self._pickled
        self._seconds, self._pickled = Counter(), 0
        return costs

    async def play(self, number: int, method: str, *args: Any) -> Any:
        result = await getattr(self, method)(number, *args)
        own = args[1:] if method == "plan_refit" and number else args  # the table is stored once
        self._pickled += len(pickle.dumps((own, result), 5))
        return result

    def _timed(self, who: tuple[str, object], work: Callable[[], Any]) -> asyncio.Future[Any]:
        def run() -> Any:
            start, result = time.thread_time(), work()
            self._seconds[who] += time.thread_time() - start
            return result

        return in_thread(run)

    async def holdings(self, rank: int) -> tuple[str, dict[str, ShardIndex]]:
        return f"GPU {rank}", self._parts[rank]

    async def destinations(self, engine: int) -> list[Any]:
        workers = self._workers[engine * self._per_engine :][: self._per_engine]
        return [pickle.loads(pickle.dumps(worker)) for worker in workers]  # each comes from its own process

    async def plan_refit(self, rank: int, *args: Any) -> dict[str, SenderAddress]:
        self._table, plan = args[0][MODEL][0], args[1][MODEL]
        self._held[rank], readers = plan.held, [name for route in plan.routes for name in route.readers]
        if (pieces := plan.outgoing.shape[1] + sum(len(route.sources) for route in plan.routes)) <= self._most:
            return dict.fromkeys(readers, SenderAddress(self._store, None))
        self._most, pickled = pieces, pickle.dumps(args, 5)
        self._real[rank] = Rank(
            Membership(rank, len(self._parts), self._store, False), self._parts[rank], self._weights
        )
        self._receivers |= dict.fromkeys(readers)
        return await self._timed(("rank", rank), lambda: self._real[rank].plan_refit(*pickle.loads(pickled)))

    async def connect(self, engine: int, connections: dict[str, Any]) -> None:
        pickled = pickle.dumps(connections)
        for name, connection in connections.items():
            self._received[name] = (
                connection.deliveries[MODEL][1].packing.shards.pieces(self._table)[0].astype(np.int32)
            )
            if name in self._receivers:
                self._receivers[name] = await self._timed(
                    ("worker", name), lambda name=name: Receiver(name, pickle.loads(pickled)[name], CPU)
                )

    async def send_refit(self, rank: int, weight_set: WeightSet) -> SenderReport:
        if rank in self._real:
            return await self._timed(("rank", rank), lambda: self._real[rank]._sender.send(weight_set))
        return SenderReport(self._of_zeros(self._held[rank]), 0, 0)

    async def take_refit(self, engine: int, weight_set: WeightSet, rounds: range, version: int) -> Acknowledgement:
        def receive(receiver: Receiver) -> Receipt:
            for round_ in rounds:
                receiver.receive(round_, lambda tensors: None)
            return receiver.receipt(self._parameters)

        receipts = []
        for name in (worker.name for worker in self._workers[engine * self._per_engine :][: self._per_engine]):
            receipt = Receipt(name, self._of_zeros(self._received[name]), dict(self._blocks), dict(self._blocks))
            if receiver := self._receivers.get(name):
                receipt = await self._timed(("worker", name), lambda receiver=receiver: receive(receiver))
            receipts.append(pickle.loads(pickle.dumps(receipt)))
        return Acknowledgement(f"engine {engine}", version, receipts)

    def _of_zeros(self, pieces: np.ndarray) -> PieceChecksums:
        by_kind = np.array([_checksum_of_zeros(kind.nbytes // kind.pieces) for kind in self._table.kinds])
        return PieceChecksums(pieces, by_kind[self._table.kind[self._table.tensors_of(pieces)]])


@cache
def _checksum_of_zeros(size: int) -> int:
    return checksums([torch.zeros(size, dtype=torch.uint8)], CPU)[0]
