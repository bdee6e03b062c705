import multiprocessing
import random
import time

import numpy as np
import pytest
import torch

from nemo_rl.checkpointing.checkpoint import OPTIMIZER_STATE
from nemo_rl.checkpointing.export import export
from nemo_rl.checkpointing.tensors import StoredTensors
from tests.support.models import load_reference, random_samples, read_tensors, reference_logprobs
from tests.support.ranks import on_ranks
from tests.support.recipes import FSDP, SMALL_BUCKETS, megatron, on_checkpoint
from tests.support.saving import go_on, read_with_megatron, save_for_ever, store_at, unbroken
from tests.support.training import SAMPLING, Outcome, whole, worst_error

pytestmark = pytest.mark.slow

SYNC, ASYNC = (megatron(checkpoint=f"{{async_save:{value}}}") for value in ("false", "true"))
MTP = megatron(mtp_num_layers=1, mtp_loss_scaling_factor=0.3)
PLAIN = megatron(optimizer="{use_distributed_optimizer:false}")
OFFLOAD = megatron(optimizer="{optimizer_cpu_offload:true,optimizer_offload_fraction:0.5}")
UNEVEN = [megatron(pp=2, first=1, ep=2) + SYNC, megatron(tp=2, pp=2, first=3) + ASYNC]
# Each loads what the one before it saved.
CHAINS = {
    "flash": ("glm4.7-flash", MTP, [*UNEVEN, megatron(cp=2, ep=2, etp=2), PLAIN, []]),
    "tied": ("qwen2", [], [megatron(pp=2, vp=2) + SMALL_BUCKETS, megatron(tp=2) + FSDP, FSDP, []]),
    "untrained mtp": ("glm5.2", [], [megatron(tp=2, ep=4), []]),
    "bfloat16": ("glm5.2", ["policy.precision=bfloat16", *megatron(tp=2, ep=2)], [[], OFFLOAD, OFFLOAD + SYNC]),
    "bfloat16 fsdp": ("llama", ["policy.precision=bfloat16", *FSDP], [[], OFFLOAD]),
}  # fmt: skip


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("chains")


@pytest.fixture(scope="module")
def runs(checkpoints, folder):
    """On 4 ranks, with one rank as the reference. In bfloat16 the layout stays, since rounding depends on it."""
    jobs, alone = {}, {}
    for name, (family, own, layouts) in CHAINS.items():
        base = [*on_checkpoint(checkpoints[family]), *own]
        jobs |= {(name, step): (go_on, base + layout, folder / name) for step, layout in enumerate(layouts, start=1)}
        (jobs if "bfloat16" in name else alone)[name] = (unbroken, base, len(layouts))
    results = on_ranks(4, jobs)
    alone["megatron"] = (read_with_megatron, store_at(folder / "flash").newest_first()[-1].tensors)
    return results | on_ranks(1, alone)


@pytest.mark.parametrize("name", CHAINS)
def test_after_each_load_the_next_update_is_that_of_an_unbroken_run(runs, name):
    start = whole(rank[0] for rank in runs[name])
    for step in range(1, len(CHAINS[name][2]) + 1):
        actual, expected = Outcome.of(runs[name, step]), Outcome.of([rank[step] for rank in runs[name]])
        assert worst_error(actual.weights, expected.weights, start)[0] <= (0 if "bfloat16" in name else 1e-3)


def test_megatrons_own_loader_reads_the_same_tensors(runs, folder):
    stored, (theirs,) = StoredTensors(store_at(folder / "flash").newest_first()[-1].tensors), runs["megatron"]
    assert any(key.startswith(OPTIMIZER_STATE) for key in theirs)
    assert all(torch.equal(stored.read(key), theirs[key]) for key in stored.blocks)


def test_ranks_write_about_equal_shares(runs, folder):
    sizes = [file.stat().st_size for file in store_at(folder / "flash").newest_first()[0].tensors.glob("__*.distcp")]
    assert len(sizes) == 4 and max(sizes) < 0.3 * sum(sizes)


def test_replicas_do_not_each_write_a_part_of_every_tensor(runs, folder):
    blocks = StoredTensors(store_at(folder / "flash").newest_first()[0].tensors).blocks
    shared = [key for key in blocks if not key.startswith(OPTIMIZER_STATE) and len({b.file for b in blocks[key]}) > 1]
    assert 0 < len(shared) <= 6  # 4 replicas cut the dense weights 3 times, and the experts' too


@pytest.mark.parametrize("name", ["flash", "tied", "untrained mtp"])
def test_an_export_gives_the_trainers_logprobs_in_transformers_and_keeps_the_mtp_layer(
    runs, folder, checkpoints, tmp_path, name
):
    export(store_at(folder / name).newest_first()[-1], tmp_path / "model", file_bytes=200_000)
    model, next_pass = load_reference(tmp_path / "model"), Outcome.of(runs[name, 2])
    for index, sample in enumerate(random_samples(2)):
        expected = reference_logprobs(model, sample, SAMPLING.temperature).detach()
        np.testing.assert_allclose(next_pass.logprobs[index], expected, atol=1e-4)
    exported, original = read_tensors(tmp_path / "model"), read_tensors(checkpoints[CHAINS[name][0]])
    assert exported.keys() == original.keys() and len(list((tmp_path / "model").glob("*.safetensors"))) > 2
    if name != "tied":
        projection = "model.layers.4.eh_proj.weight"
        assert torch.equal(exported[projection], original[projection]) == (name == "untrained mtp")


def test_kill_9_at_20_random_moments_never_loses_the_last_whole_checkpoint(checkpoints, tmp_path):
    context, rng, reached = multiprocessing.get_context("forkserver"), random.Random(0), 0
    for _ in range(20):
        ready = context.Event()
        process = context.Process(target=save_for_ever, args=(on_checkpoint(checkpoints["llama"]), tmp_path, ready))
        process.start()
        assert ready.wait(120)
        time.sleep(rng.uniform(0, 0.3))
        process.kill()
        process.join()
        newest = store_at(tmp_path).newest_first()[0]
        stored, step = StoredTensors(newest.tensors), newest.progress().total_steps
        assert step > reached and all(
            stored.read(key).eq(0 if key.startswith(OPTIMIZER_STATE) else step).all() for key in stored.blocks
        )
        reached = step
