"""A worker that a refit can take weights from: a policy rank, or a reader of stored weights."""

import asyncio
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from nemo_rl.distributed.actor import Worker
from nemo_rl.distributed.process_group import Membership
from nemo_rl.distributed.threads import in_thread
from nemo_rl.kernels.quantised import QuantisedMatrix
from nemo_rl.refit.encoding import PartEncoder, RefitEncoding
from nemo_rl.refit.plan import ShardIndex
from nemo_rl.refit.routing import RankPlan
from nemo_rl.refit.sender import Sender, SenderReport, Transport
from nemo_rl.refit.table import TensorTable
from nemo_rl.refit.transports import SenderAddress, device_identity
from nemo_rl.refit.weight_sets import WeightSet


class WeightSource(Worker, ABC):
    _sender: Sender | None = None
    _sending: asyncio.Future[SenderReport] | None = None

    def __init__(self, member: Membership, device: torch.device) -> None:
        self.member = member
        self.device = device

    @abstractmethod
    def shard_indices(self) -> dict[str, ShardIndex]: ...

    @abstractmethod
    def tensor(self, name: str) -> Tensor | QuantisedMatrix:
        """This rank's part of a tensor that `shard_indices` names, as it is held. No other rank is involved."""

    def holdings(self) -> tuple[str, dict[str, ShardIndex]]:
        """This rank's device and parts. Equal indices become one object, which the driver unpickles once."""
        distinct: dict[ShardIndex, ShardIndex] = {}
        parts = {name: distinct.setdefault(part, part) for name, part in self.shard_indices().items()}
        return device_identity(self.device), parts

    def plan_refit(
        self,
        tensors: dict[WeightSet, tuple[TensorTable, RefitEncoding]],
        plans: dict[WeightSet, RankPlan],
        transport: Transport,
        host: str,
    ) -> dict[str, SenderAddress]:
        """`host` is this node's address. The result tells each of its engine workers how to connect."""
        self._sender, parts = None, self.shard_indices()  # an earlier connection's buffer goes first
        sets = {
            key: (table, plans[key], PartEncoder(encoding, parts, self.tensor, self.device))
            for key, (table, encoding) in tensors.items()
        }
        self._sender = Sender(self.member, host, self.device, sets, transport)
        return self._sender.endpoints

    async def send_refit(self, weight_set: WeightSet) -> SenderReport:
        """Runs in a thread, so that `close_refit_links` can end its waits."""
        assert self._sender
        self._sending = in_thread(self._sender.send, weight_set)
        return await asyncio.shield(self._sending)

    async def close_refit_links(self) -> None:
        """Afterwards this rank is in none of a refit's collectives."""
        if self._sender:
            self._sender.close_links()
        if self._sending:
            await asyncio.wait([self._sending])
            self._sending = None
