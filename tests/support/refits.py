"""Refits between real ranks and receivers in their threads, without Ray or an engine."""

import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
import torch.distributed as dist

from nemo_rl.distributed.process_group import Membership
from nemo_rl.refit.encoding import RefitEncoding
from nemo_rl.refit.plan import find_holders
from nemo_rl.refit.receiver import Connection, Receiver, rounds_per_call
from nemo_rl.refit.routing import make_refit_plan
from nemo_rl.refit.sender import Transport
from nemo_rl.refit.source import WeightSource
from nemo_rl.refit.table import Inventory
from nemo_rl.refit.verification import Acknowledgement, ChecksumVerifier
from nemo_rl.refit.weight_sets import WeightSet

MODEL = WeightSet.MODEL


def gathered(own):
    dist.all_gather_object(everyone := [None] * dist.get_world_size(), own)
    return everyone


class Source(WeightSource):
    def __init__(self, device, parts, tensor):
        super().__init__(Membership(dist.get_rank(), dist.get_world_size(), None, False), device)
        self._parts, self._tensor = parts, tensor

    def shard_indices(self):
        return self._parts

    def tensor(self, name):
        return self._tensor(name)


class Refits:
    """Every rank makes one. A worker's receiver runs beside its sender. `encoding` is `RefitEncoding.of`'s rest."""

    def __init__(self, source, weights, workers, buffer_bytes, *encoding, transport=Transport(None)):  # noqa: B008
        rank, ranks, holders = dist.get_rank(), dist.get_world_size(), find_holders(gathered(source.shard_indices()))
        encoding = RefitEncoding.of(weights, holders, *encoding)
        self.inventory = Inventory(*encoding.tensors(weights, holders), workers, ranks, encoding.dtype)
        senders, table = [index % ranks for index in range(len(workers))], self.inventory.table
        self.plan = make_refit_plan(self.inventory, senders, buffer_bytes, colocated=transport.store is None)
        self.verifier, self._sends_deltas = ChecksumVerifier(self.inventory), transport.sends_deltas
        own = {MODEL: self.plan.by_rank[rank]}
        endpoints = source.plan_refit({MODEL: (table, encoding)}, own, transport, "127.0.0.1")
        self.sender, self.receivers = source._sender, {}
        for name, endpoint in endpoints.items():
            connection = Connection({MODEL: (table, self.plan.deliveries[name])}, endpoint, transport.sends_deltas)
            self.receivers[name] = Receiver(name, connection, source.device)

    def receive(self, name, load):
        for round_ in range(0, self.plan.rounds, rounds_per_call(self._sends_deltas)):
            self.receivers[name].receive(round_, load)
        return self.receivers[name].receipt([])

    def run(self, before_load=lambda worker: None):
        """Verifies a refit, and returns every worker's tensors, by worker and name."""
        loaded = {}

        def take(worker):
            def load(tensors):
                before_load(worker)
                loaded.update(((worker, name), tensor.to("cpu", copy=True)) for name, tensor in tensors)

            return self.receive(worker, load)

        with ThreadPoolExecutor(len(self.receivers) + 1) as threads:
            receipts = threads.map(take, self.receivers)
            self.reports = gathered(self.sender.send(MODEL))
            # There are no parameters here, so none could change.
            self.receipts = [replace(receipt, loaded={}) for own in gathered(list(receipts)) for receipt in own]
        self.verify()
        torch.save(loaded, file := io.BytesIO())  # pickle cannot hold FP8
        return {key: t for own in gathered(file.getvalue()) for key, t in torch.load(io.BytesIO(own)).items()}

    def verify(self):
        self.verifier.verify(0, [own.checksums for own in self.reports], [Acknowledgement("e", 0, self.receipts)])
