"""Communication beside computation: it changes no bit, and nothing sees weights that are on their way."""

import asyncio
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from megatron.core.distributed import param_and_grad_buffer
from torch.overrides import TorchFunctionMode

from nemo_rl.checkpointing.tensors import StoredTensors, write_index
from nemo_rl.data.packing import pack_sequences
from nemo_rl.distributed.actor import Actor
from nemo_rl.distributed.process_group import Membership, StoreAddress
from nemo_rl.planning.memory import Offload
from nemo_rl.policy import worker
from nemo_rl.policy.group import packing_of
from nemo_rl.policy.optim import optimizer
from tests.support.ranks import on_ranks
from tests.support.recipes import FSDP, SMALL_BUCKETS, megatron, on_checkpoint
from tests.support.training import SAMPLING, Rank, WeightedLoss, whole

pytestmark = pytest.mark.slow

IN_TURN = megatron(distributed_data_parallel_config="{overlap_grad_reduce:false,overlap_param_gather:false}")
OFFLOAD = megatron(optimizer="{optimizer_cpu_offload:true,optimizer_offload_fraction:0.7}")
BFLOAT16, MUON = ["policy.precision=bfloat16"], megatron(optimizer="{optimizer:muon,exp_avg_dtype:bfloat16}")
MTP = megatron(mtp_num_layers=1, mtp_loss_scaling_factor=0.3, activation_checkpointing="true")
# The checkpoint, the settings of both runs, and those of the one that overlaps nothing or offloads nothing.
PAIRS = {
    "tied": ("qwen2", BFLOAT16, IN_TURN),
    "experts and mtp": ("glm5.2", MTP, IN_TURN),
    "unsharded": ("llama", megatron(optimizer="{use_distributed_optimizer:false}"), IN_TURN),
    "streamed muon": ("llama", BFLOAT16 + MUON, OFFLOAD),
    "streamed fsdp": ("qwen2", BFLOAT16 + FSDP, OFFLOAD),
}
READERS = ("refit", "save", "offload", "reference", "pass")


def two_steps(device, overrides):
    """Each has two calls with gradients, and a pass without them before the update, as an asynchronous run has."""
    rank, records = Rank(device, overrides), []
    for step in (1, 2):
        for is_last in (False, True):
            batches = rank.share(rank.samples(10 * step + is_last, groups=2))
            rank.trainer.forward_backward(batches, SAMPLING, WeightedLoss(100), is_last)
        rank.trainer.forward(batches[:1], SAMPLING)
        with patch.object(optimizer, "STREAMED_AT_ONCE", 1001):
            records.append(rank.trainer.step(step, waits=step == 2).grad_norm)
    return records, rank.weights()


@contextmanager
def slow_network(events):
    """Gathered weights are NaN until they are waited for, so whatever does not wait is found out."""

    class Late:
        def __init__(self, bucket):
            self.bucket, self.values = bucket, bucket.param_data.clone()
            bucket.param_data.fill_(torch.nan)

        def wait(self):
            events.append("gathered")
            self.bucket.param_data.copy_(self.values)

    def gather(group):
        start_gather(group)
        group.param_gather_handle.wait()
        group.param_gather_handle = Late(*group.buckets)

    def reduce(group, **options):
        events.extend(["reducing"] * (group.grad_reduce_handle is None))
        start_reduction(group, **options)

    kind = param_and_grad_buffer._ParamAndGradBucketGroup
    start_gather, start_reduction = kind.start_param_sync, kind.start_grad_sync
    with patch.object(kind, "start_param_sync", gather), patch.object(kind, "start_grad_sync", reduce):
        yield


def order_of_events(device, overrides):
    rank, events = Rank(device, overrides), []
    batches = rank.share(rank.samples(1))
    for number, layer in rank.trainer.model.layers.items():
        layer.register_forward_hook(partial(lambda number, *_: events.append(f"forward {number}"), number))
        layer.mlp_norm.weight.register_hook(partial(lambda number, _: events.append(f"backward {number}"), number))
    with slow_network(events):
        rank.trainer.forward_backward(batches, SAMPLING, WeightedLoss(100))
        events.append("last call")
        rank.trainer.forward_backward(batches, SAMPLING, WeightedLoss(100), is_last=True)
        events.append("step")
        rank.trainer.step(1, waits=False)
        events.append("next pass")
        rank.trainer.forward(batches[:1], SAMPLING)
    so_far = list(events)
    rank.trainer.forward_backward(batches[:1], SAMPLING, WeightedLoss(100), is_last=True)
    with pytest.raises(AssertionError, match="a gradient came after the last backward pass"):
        rank.trainer.forward_backward(batches[:1], SAMPLING, WeightedLoss(100))
    return so_far


def read_after_steps(device, overrides, folder):
    """What each reader sees right after an update, through the calls that the driver makes."""
    rank, actor = Rank(device, overrides), Actor(folder / "log")
    member = Membership(dist.get_rank(), dist.get_world_size(), StoreAddress("", 0, 120), device.type == "cuda")
    data = pack_sequences(rank.samples(1, groups=2), packing_of(rank.spec.config, True, 1), 2)[dist.get_rank()]

    async def call(method, *args):
        result = await actor.call(method, *args)
        assert not isinstance(result, Exception), result
        return result

    async def refit():
        return {name: (await call("tensor", name)).cpu().clone() for name in await call("shard_indices")}

    async def save():
        await call("start_save", folder, False)
        dist.all_gather_object(files := [None] * 2, await call("finish_save"))
        if dist.get_rank() == 0:
            write_index(folder, [file for own in files for file in own])
        dist.barrier()
        return {name: StoredTensors(folder).read(name) for name in await call("shard_indices")}

    async def offload():
        await call("offload", Offload(1, True), False)
        await call("reload")
        return await refit()

    async def scores(reference):
        logprobs = (await call("forward", data, SAMPLING, reference)).logprobs
        return {sample: torch.tensor(values) for sample, values in logprobs.items()} | await refit()

    async def read():
        with patch.object(worker, "join_process_group", lambda _: device):
            assert await actor.build("nemo_rl.policy.worker:PolicyWorker", member, rank.spec) is None
        seen, readers = {}, (refit, save, offload, partial(scores, True), partial(scores, False))
        for name, reader in zip(READERS, readers, strict=True):
            await call("forward_backward", data, SAMPLING, WeightedLoss(100))
            await call("step", 1)
            seen[name] = await reader()
        return seen

    if IN_TURN[0] in overrides:
        return asyncio.run(read())
    with slow_network([]):
        return asyncio.run(read())


class Readbacks(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("item", "tolist", "cpu", "nonzero", "__float__", "__int__", "__bool__")
        return function(*args, **kwargs or {})


def readbacks_at_each_layer(device, overrides):
    rank, counts, mode = Rank(device, overrides), [], Readbacks()
    for layer in rank.trainer.model.layers.values():
        layer.register_forward_hook(lambda *_: counts.append(mode.count))
    batches = rank.share(rank.samples(1))
    with mode:
        rank.trainer.forward_backward(batches, SAMPLING, WeightedLoss(100))
    return len(batches), counts, mode.count


@pytest.fixture(scope="module")
def runs(request, checkpoints, tmp_path_factory):
    def on(family):
        return [*on_checkpoint(checkpoints[family]), *SMALL_BUCKETS]

    jobs = {}
    for name, (family, both, other) in PAIRS.items():
        jobs |= {(name, 0): (two_steps, on(family) + both), (name, 1): (two_steps, on(family) + both + other)}
    jobs["waiting"] = (readbacks_at_each_layer, on("llama") + megatron(pp=2, vp=2))
    for name, own in {"late": [], "in turn": IN_TURN}.items():
        jobs[name] = (read_after_steps, on("qwen2") + own, Path(tmp_path_factory.mktemp("saved")))
    jobs["order"] = (order_of_events, on("llama"))
    return on_ranks(2, jobs, "nccl" if request.config.getoption("--nccl") else "cpu")


@pytest.mark.parametrize("name", PAIRS)
def test_overlapping_and_streaming_change_no_bit(runs, name):
    (norms, weights), (other_norms, others) = (zip(*runs[name, side], strict=True) for side in (0, 1))
    assert norms == other_norms and all(norm > 0 for norm in norms[0])
    torch.testing.assert_close(whole(weights), whole(others), rtol=0, atol=0)


def test_reductions_start_inside_the_last_backward_pass_and_only_there(runs):
    for events in runs["order"]:
        last = {event: index for index, event in enumerate(events[: events.index("step")])}
        reductions = [index for index, event in enumerate(events) if event == "reducing"]
        assert last["last call"] < last["forward 3"] < reductions[0]
        assert all("reducing" in events[last[f"backward {n + 1}"] : last[f"backward {n}"]] for n in range(3))
        assert len(reductions) > 4 and reductions[-1] < events.index("step")


def test_a_pass_waits_for_each_layers_weights_only_as_it_reaches_them(runs):
    for events in runs["order"]:
        start = events.index("next pass")
        assert "gathered" not in events[:start]
        assert all(events[events.index(f"forward {layer}", start) + 1] == "gathered" for layer in range(3))


@pytest.mark.parametrize("reader", READERS)
def test_no_reader_sees_weights_that_are_on_their_way(runs, reader):
    for late, in_turn in zip(runs["late"], runs["in turn"], strict=True):
        assert late[reader]
        torch.testing.assert_close(late[reader], in_turn[reader], rtol=0, atol=0)


def test_no_value_is_read_back_until_the_last_micro_batch_has_run(runs):
    for batches, counts, _ in runs["waiting"]:
        assert batches > 2 and len(counts) >= 2 * batches and set(counts) == {0}
    assert runs["waiting"][-1][2] > 0  # the last stage's results, at the end
