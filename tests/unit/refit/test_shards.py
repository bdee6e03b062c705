"""Shards on their way from real ranks into vLLM's loaders."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from nemo_rl.distributed.process_group import StoreAddress
from nemo_rl.errors import RunError
from nemo_rl.models.table import COLUMNS, ROWS, Weight
from nemo_rl.refit.plan import Destination, ShardIndex
from nemo_rl.refit.sender import Transport
from nemo_rl.refit.shared_folder import SharedFolder
from tests.support.ranks import on_ranks
from tests.support.refits import MODEL, Refits, Source

RANKS, LAYOUTS = 4, list(product([1, 2, 4], [1, 2, 3, 4, 6]))
SPLITS = [ROWS, COLUMNS, None] * 4  # ranks may divide a weight that an engine does not, by rows
WEIGHTS = {f"m{n}.weight": Weight(f"m{n}.weight", (12, 24), f"m{n}.weight", axis) for n, axis in enumerate(SPLITS)}
VALUES = torch.arange(12 * 24.0).view(12, 24)
CARRIERS = ["memory", "network", "network deltas", "folder deltas"]


def value_of(name, version):
    return VALUES + 1000 * list(WEIGHTS).index(name) + version * (VALUES % 50 == 0)


def connected(device, parts, shards, versions, buffer_bytes=2_600, transport=Transport(None)):  # noqa: B008
    """To `shards` workers, and to one that wants everything."""

    def part(name):
        return value_of(name, versions[-1]).chunk(parts, WEIGHTS[name].split or 0)[index].to(device)

    index, modules = dist.get_rank() % parts, [weight.module for weight in WEIGHTS.values()]
    workers = [Destination(str(n), "cpu", shards=dict.fromkeys(modules, ShardIndex(n, shards))) for n in range(shards)]
    source = Source(device, dict.fromkeys(WEIGHTS, ShardIndex(index, parts)), part)
    workers.append(Destination("whole", "cpu"))
    return Refits(source, list(WEIGHTS.values()), workers, buffer_bytes, "float32", transport=transport)


def check(loaded, shards, version):
    assert len(loaded) == len(WEIGHTS) * (shards + 1)
    for (worker, name), tensor in loaded.items():
        whole, split = value_of(name, version), WEIGHTS[name].split
        is_whole = worker == "whole" or split is None
        assert torch.equal(tensor, whole if is_whole else whole.chunk(shards, split)[int(worker)]), (worker, name)


def at_any_ratio(device, parts, shards):
    refits = connected(device, parts, shards, [0])
    with patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as collective:
        check(refits.run(), shards, 0)
    assert collective.call_count == refits.plan.rounds
    if shards > 1:
        first, second = (next(r for r in refits.receipts if r.destination == name).received for name in "01")
        first.sums[:] = second.sums
        with pytest.raises(RunError, match=r"0 computed another checksum than the sender's for m\d"):
            refits.verify()


def transport_of(carrier, folder):
    if carrier.startswith("network"):
        with socket.create_server(("127.0.0.1", 0)) as free:
            store = StoreAddress("127.0.0.1", free.getsockname()[1], 60)
        return Transport(store, "deltas" in carrier), store.serve()
    return (Transport(None) if carrier == "memory" else Transport(SharedFolder(folder), True)), None


def with_slow_readers(device, carrier, buffer_bytes, folder):
    """A sender that did not wait would overwrite a bucket while its reader sleeps."""
    transport, _server = transport_of(carrier, folder)
    refits = connected(device, 2, 4, versions := [0], buffer_bytes, transport)
    with patch("nemo_rl.refit.receiver.ROUNDS_PER_CALL", 5):
        for version in range(3):
            versions.append(version)
            check(refits.run(lambda worker: time.sleep(0.003 * (worker in ("1", "whole")))), 4, version)
    sent, full = (sum(getattr(own, kind) for own in refits.reports) for kind in ("delta_bytes", "full_bytes"))
    assert 0 < sent < 0.3 * full if transport.sends_deltas else sent == full == 0


def with_a_lost_worker(device):
    """Worker 1 is gone, and its sender has parts that all others need."""
    refits, names = connected(device, 4, 2, [0]), []
    refits.receivers.pop("1", None)
    with ThreadPoolExecutor() as threads:
        takes = [threads.submit(refits.receive, name, names.extend) for name in refits.receivers]
        error = threads.submit(refits.sender.send, MODEL).exception()
    return str(error), len(names), [take.exception() for take in takes if take.exception()]


def with_a_failing_loader(device):
    """Worker 1's loader raises at once. The others' rounds must still end, or vLLM would never report it."""
    refits, names = connected(device, 4, 2, [0]), []
    loaders = {name: (lambda tensors: 1 / 0) if name == "1" else names.extend for name in refits.receivers}
    with ThreadPoolExecutor() as threads:
        takes = [threads.submit(refits.receive, *own) for own in loaders.items()]
        refits.sender.send(MODEL)
    return len(names), [str(take.exception()) for take in takes if take.exception()]


def with_drift(device):
    with pytest.raises(RunError, match=r"policy ranks 1 and 3 hold different values of m0\.weight"):
        connected(device, 2, 1, [dist.get_rank() == 3]).run()


@pytest.mark.parametrize("device", ["cpu", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_shards_arrive_and_are_verified_at_any_ratio_and_by_every_transport(tmp_path, device):
    """One process cannot be both ends of CUDA IPC or NCCL, so on a GPU the buckets go on through a folder."""
    folder = ("folder deltas", 2_600, tmp_path)
    if device == "nccl":
        on_ranks(RANKS, {"folder": (with_slow_readers, *folder)}, device)
        return
    jobs = {layout: (at_any_ratio, *layout) for layout in LAYOUTS}
    # In the smaller buffer, two whole tensors overlap.
    jobs |= {own: (with_slow_readers, *own, tmp_path) for own in product(CARRIERS, [1_400, 2_600])}
    faults = {"drift": (with_drift,), "failing": (with_a_failing_loader,), "lost": (with_a_lost_worker,)}
    lost = (results := on_ranks(RANKS, jobs | faults))["lost"]
    assert results["failing"] == [(len(WEIGHTS), []), (0, ["division by zero"]), (len(WEIGHTS), []), (0, [])]
    gone = "the refit of 1 broke off: the other end of the refit is gone."
    assert lost == [("None", len(WEIGHTS), []), (gone, 0, []), ("None", len(WEIGHTS), []), ("None", 0, [])]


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
