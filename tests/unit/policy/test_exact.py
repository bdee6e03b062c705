"""The exact layers against the ordinary ones. Without a GPU, plain torch stands in for vLLM's kernels."""

import sys
from dataclasses import replace
from functools import cache
from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch

from nemo_rl.planning.exact import EXACT
from nemo_rl.planning.plan import make_plan
from nemo_rl.records.replay import KeptSets, Replay
from nemo_rl.records.sampling import Sampling
from tests.support import plain_kernels
from tests.support.models import VOCAB
from tests.support.ranks import on_ranks
from tests.support.recipes import megatron, on_checkpoint
from tests.support.training import SAMPLING, Outcome, Rank, total, worst_error
from tests.support.trees import WHOLE, random_trees

ON, BFLOAT16 = [f"{EXACT}=true"], ["policy.precision=bfloat16"]
SCALED = ["+policy.hf_config_overrides.routed_scaling_factor=2.5"]
MODELS = {"llama": [], "qwen2": [], "qwen3": [], "qwen3-moe": [], "glm4.5": SCALED}
MODELS["glm4.5"] += megatron(mtp_num_layers=1, mtp_loss_scaling_factor=0.3)
# In bfloat16, a few tokens would choose other experts than in float32, and hide all else.
EVERY_EXPERT = {
    "qwen3-moe": ["+policy.hf_config_overrides.num_experts_per_tok=8"],
    "glm4.5": ["+policy.hf_config_overrides.num_experts_per_tok=8", "+policy.hf_config_overrides.topk_group=4"],
}
LAYOUTS = {
    "dp": [],
    "pp": megatron(pp=2),
    "cp": megatron(cp=2, activation_checkpointing="true"),
    "cp ring": megatron(cp=2, cp_comm_type="p2p"),
    "ep": megatron(ep=2),
    "ep allgather": megatron(ep=2, moe_token_dispatcher_type="allgather"),
}
KERNELS = "linear norm norm_of_sum rotate attend swiglu route experts sum_of_experts scaled logprobs"
CHUNKED = ["policy.logprob_chunk_size=7"]


def labels_and_neighbours(sample):
    sets = [(label + np.arange(1 + label % 5)) % VOCAB for label in sample.response[sample.loss_mask]]
    return KeptSets(np.concatenate(sets).astype(np.int32), np.array(list(map(len, sets)), np.int32))


class TreeRank(Rank):
    def __init__(self, device, overrides):
        if device.type == "cpu":
            sys.modules["nemo_rl.policy.exact.kernels"] = plain_kernels
        super().__init__(device, [*WHOLE, *overrides], lambda config: make_plan(config.changed({EXACT: False})))

    def samples(self, seed):
        samples = random_trees(seed, system=40) + super().samples(seed)
        return [replace(own, replay=Replay(kept_sets=labels_and_neighbours(own))) for own in samples]

    def logprobs(self, sampling=SAMPLING):
        return self.trainer.forward(self.share(self.samples(1)), sampling)


def one_update(device, overrides):
    rank = TreeRank(device, ["policy.max_total_sequence_length=128", *overrides])
    passes = {"forward": SAMPLING, "at 1": Sampling(), "filtered": Sampling(top_k=5)}
    return {name: rank.logprobs(sampling) for name, sampling in passes.items()} | rank.update(1)


def joined(logprobs):
    return np.concatenate([logprobs[sample] for sample in sorted(logprobs)])


def of_pass(ranks, name):
    return joined(total(rank[name] for rank in ranks).logprobs)


@pytest.fixture(scope="module")
def launch(checkpoints):
    def job(family, *overrides):
        return one_update, [*on_checkpoint(checkpoints[family]), *MODELS[family], *overrides]

    @cache
    def results(ranks, device="cpu"):
        exact = ON + BFLOAT16 * (device != "cpu")
        if ranks > 1:
            return on_ranks(ranks, {name: job("glm4.5", *exact, *own) for name, own in LAYOUTS.items()}, device)
        kinds, changes, jobs = {"float32": [], "exact": exact + CHUNKED}, {}, {}
        if device != "cpu":
            kinds["ordinary"], changes, jobs = BFLOAT16, EVERY_EXPERT, {"alone": job("glm4.5", *exact)}
        for family, kind in product(MODELS, kinds):
            jobs[family, kind] = job(family, *kinds[kind], *changes.get(family, ()))
        return on_ranks(ranks, jobs, device)

    return results


@pytest.mark.slow
@pytest.mark.parametrize("case", [*MODELS, *LAYOUTS])
def test_values_and_gradients_are_the_ordinary_layers(launch, case):
    ranks = launch(2)[case] if case in LAYOUTS else launch(1)[case, "exact"]
    ordinary = launch(1)[case if case in MODELS else "glm4.5", "float32"]
    for name in ("at 1", "filtered"):
        np.testing.assert_allclose(of_pass(ranks, name), of_pass(ordinary, name), atol=1e-4)
    actual, expected = Outcome.of(ranks), Outcome.of(ordinary)
    np.testing.assert_allclose(joined(actual.logprobs), joined(expected.logprobs), atol=1e-4)
    np.testing.assert_array_equal(of_pass(ranks, "forward"), of_pass(ranks, "pass"))
    assert worst_error(actual.gradients, expected.gradients)[0] < 1e-4


def with_each_kernel_wrong(device, overrides):
    def trained():
        return joined(TreeRank(device, overrides).update(1)["pass"].logprobs)

    def wrong(kernel):
        def call(*arguments, **settings):
            out = kernel(*arguments, **settings)
            return (out[0], 1.1 * out[1]) if isinstance(out, tuple) else 1.1 * out

        return call

    right, changes = trained(), {}
    for name in KERNELS.split():
        with mock.patch.object(plain_kernels, name, wrong(getattr(plain_kernels, name))):
            changes[name] = np.abs(trained() - right).max()
    return changes


@pytest.mark.nightly
def test_the_pass_that_trains_takes_its_values_from_every_kernel(checkpoints):
    overrides = [*on_checkpoint(checkpoints["glm4.5"]), *ON, "policy.max_total_sequence_length=128"]
    (changes,) = on_ranks(1, {"": (with_each_kernel_wrong, overrides)})[""]
    assert min(changes.values()) > 0.01, changes


@pytest.mark.gpu
@pytest.mark.parametrize("family", MODELS)
def test_with_vllms_kernels_the_gradients_are_as_close_to_float32_as_ever(launch, family):
    runs = {kind: Outcome.of(launch(1, "nccl")[family, kind]) for kind in ("float32", "ordinary", "exact")}
    flat = {kind: torch.cat([own.flatten() for own in run.gradients.values()]) for kind, run in runs.items()}
    errors = {kind: float((flat[kind] - flat["float32"]).norm() / flat["float32"].norm()) for kind in flat}
    print(family, errors)
    assert errors["exact"] < 1.5 * errors["ordinary"]


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_with_vllms_kernels_a_layout_changes_no_bit(launch, layout):
    ranks, alone = launch(2, "nccl")[layout], launch(1, "nccl")["alone"]
    for own, theirs in (("forward", "forward"), ("pass", "forward"), ("at 1", "at 1"), ("filtered", "filtered")):
        np.testing.assert_array_equal(of_pass(ranks, own), of_pass(alone, theirs))
