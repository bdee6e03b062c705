"""Shards on their way from real ranks into vLLM's loaders."""

from itertools import product

import pytest
import torch
import torch.distributed as dist

from nemo_rl.distributed.process_group import Membership
from nemo_rl.errors import RunError
from nemo_rl.models.table import COLUMNS, ROWS, Weight
from nemo_rl.refit.encoding import RefitEncoding
from nemo_rl.refit.plan import Destination, ShardIndex, find_holders, make_refit_plan
from nemo_rl.refit.receiver import Connection, Receiver
from nemo_rl.refit.source import WeightSource
from nemo_rl.refit.verification import Acknowledgement, ChecksumVerifier
from nemo_rl.refit.weight_sets import WeightSet
from tests.support.ranks import on_ranks

RANKS, LAYOUTS = 4, list(product([1, 2, 4], [1, 2, 3, 4, 6]))
WEIGHTS = {w.name: w for w in (Weight(f"m{axis}.weight", (12, 24), f"m{axis}", axis) for axis in (ROWS, COLUMNS))}
VALUES = torch.arange(12 * 24.0).view(12, 24)


class Source(WeightSource):
    def __init__(self, device, parts):
        self.member, self.device, self._parts = Membership(dist.get_rank(), RANKS, None, False), device, parts

    def shard_indices(self):
        return dict.fromkeys(WEIGHTS, ShardIndex(self.member.rank % self._parts, self._parts))

    def tensor(self, name):
        return VALUES.chunk(self._parts, WEIGHTS[name].split)[self.member.rank % self._parts].contiguous()


def workers_of(shards):
    """And one that wants everything."""
    own = [Destination(str(n), "cpu", shards=dict.fromkeys(("m0", "m1"), ShardIndex(n, shards))) for n in range(shards)]
    return [*own, Destination("whole", "cpu")]


def refit(device, parts, shards):
    source, workers, shard_indices = Source(device, parts), workers_of(shards), [None] * RANKS
    dist.all_gather_object(shard_indices, source.shard_indices())
    holders, senders = find_holders(shard_indices), [index % RANKS for index in range(len(workers))]
    plan = make_refit_plan(list(WEIGHTS.values()), holders, workers, senders, RANKS, "float32", 1_200)
    source.plan_refit({WeightSet.MODEL: plan}, {WeightSet.MODEL: RefitEncoding("float32")})
    shared = source.share_refit_buffer()
    receivers = {
        name: Receiver(name, Connection({WeightSet.MODEL: delivery.buckets}, shared), device)
        for name, delivery in plan.deliveries.items()
        if delivery.sender == dist.get_rank()
    }
    loaded = {}
    for round_ in range(plan.rounds):
        source.stage(WeightSet.MODEL, round_)
        for worker, receiver in receivers.items():
            tensors = []
            receiver.receive(round_, tensors.extend)
            loaded |= {(worker, name): tensor.clone() for name, tensor in tensors}
    return holders, source.checksums(WeightSet.MODEL), [receiver.receipt([]) for receiver in receivers.values()], loaded


def test_shards_arrive_and_are_verified_at_any_ratio_of_trainer_and_engine():
    for (_, shards), by_rank in on_ranks(RANKS, {layout: (refit, *layout) for layout in LAYOUTS}).items():
        (holders, *_), sent, receipts, loaded = zip(*by_rank, strict=True)
        loaded = {key: tensor for own in loaded for key, tensor in own.items()}
        for name, weight in WEIGHTS.items():
            assert torch.equal(torch.cat([loaded[str(n), name] for n in range(shards)], weight.split), VALUES)
            assert torch.equal(loaded["whole", name], VALUES)
        receipts = {receipt.destination: receipt for own in receipts for receipt in own}
        verifier = ChecksumVerifier(list(WEIGHTS.values()), holders, workers_of(shards))
        verifier.verify(0, sent, [Acknowledgement("e", 0, list(receipts.values()))])
        if shards > 1:
            receipts["0"].received[:] = receipts["1"].received
            with pytest.raises(RunError, match="0 computed another checksum"):
                verifier.verify(1, sent, [Acknowledgement("e", 1, list(receipts.values()))])


@pytest.mark.vllm
def test_a_loader_that_wants_anything_but_the_shard_fails():
    from nemo_rl.generation.vllm.shards import ShardProxy

    kept = VALUES[:, 8:16]
    whole = ShardProxy("m1.weight", kept, COLUMNS, ShardIndex(1, 3))
    (again,) = whole.unsqueeze(0).unbind()
    assert again.shape == VALUES.shape and torch.equal(again.narrow(1, 8, 8), kept)
    narrowed = [lambda own=own: whole.narrow(*own) for own in [(1, 0, 8), (1, 8, 4), (0, 8, 8)]]
    for use in [
        *narrowed,
        lambda: whole[:, 8:16],
        whole.t,
        lambda: whole.unbind(1),
        lambda: VALUES.clone().copy_(whole),
    ]:
        with pytest.raises(RunError, match=r"only shard 1 of 3 along axis 1 of m1\.weight"):
            use()
