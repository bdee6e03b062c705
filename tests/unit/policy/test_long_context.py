"""Each way to cross the context ranks, and chunked expert dispatch, against one rank. --nccl runs them on GPUs."""

from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch

from nemo_rl.kernels import tuning
from nemo_rl.planning.activations import Pass
from tests.support.adapters import trained_adapter
from tests.support.models import FAMILIES, write_checkpoint
from tests.support.ranks import on_ranks
from tests.support.recipes import REPLAY, megatron, on_checkpoint
from tests.support.training import SAMPLING, Outcome, Rank, WeightedLoss, worst_error

pytestmark = pytest.mark.slow

RECOMPUTE = megatron(activation_checkpointing="true")
OFFLOAD = megatron(fine_grained_activation_offloading="true")
ALLGATHER = megatron(moe_token_dispatcher_type="allgather")
RESHAPED = {
    "two key heads": FAMILIES["qwen3.5"] | {"linear_num_key_heads": 2},
    "one key head": FAMILIES["qwen3"] | {"num_attention_heads": 8, "num_key_value_heads": 1},
    "three key heads": FAMILIES["llama"] | {"num_attention_heads": 12, "num_key_value_heads": 3, "hidden_size": 96},
}
MODELS = {
    "lora": ("glm4.7-flash", trained_adapter()),
    "mtp": ("glm4.7-flash", megatron(mtp_num_layers=1, mtp_loss_scaling_factor=0.3)),
    "replay": ("glm5.2", REPLAY),
}
CASES = {
    "sinks and windows, gathered": ("gpt-oss", megatron(cp=4, ep=2) + OFFLOAD),
    "sinks and windows, ulysses": ("gpt-oss", megatron(cp=2, cp_comm_type="a2a", ep=4, moe_dispatch_chunks=3)),
    "sinks and windows, ring": ("gpt-oss", megatron(cp=4, cp_comm_type="p2p") + RECOMPUTE),
    "latent, by layer": ("mtp", megatron(tp=2, cp=2, ep=2, cp_comm_type="[a2a,p2p,all_gather,a2a]")),
    "deltanet with fewer key heads than ranks": ("two key heads", megatron(tp=2, cp=2, cp_comm_type="a2a") + RECOMPUTE),
}
NIGHTLY = {
    "fewer key heads than ranks": ("one key head", megatron(cp=4, cp_comm_type="a2a")),
    "key heads that the ranks do not divide": ("three key heads", megatron(cp=2, cp_comm_type="a2a")),
    "windows, gathered": ("gpt-oss", megatron(tp=2, cp=2)),
    "norms across heads": ("olmo2", megatron(tp=2, cp=2, cp_comm_type="a2a+p2p") + OFFLOAD),
    "latent lora, ulysses": ("lora", megatron(cp=2, pp=2, cp_comm_type="a2a") + RECOMPUTE + OFFLOAD),
    "latent lora, ring": ("lora", megatron(cp=4, ep=4, cp_comm_type="p2p") + OFFLOAD),
    "sparse attention gathers": ("replay", megatron(cp=4, ep=4, cp_comm_type="p2p", moe_dispatch_chunks=1)),
    "deltanet with experts": ("qwen3.5-moe", megatron(cp=4, ep=2, cp_comm_type="p2p")),
    "more chunks than tokens": ("replay", megatron(tp=2, cp=2, ep=2, etp=2, moe_dispatch_chunks=20)),
    "more gathered chunks than tokens": ("mtp", megatron(tp=2, ep=4, moe_dispatch_chunks=20) + ALLGATHER),
}


def update(device, overrides, mask_bits):
    with mock.patch.object(tuning, "MASK_BITS", mask_bits):
        return Rank(device, overrides).update(1)


@pytest.fixture(scope="module")
def launch(request, checkpoints, tmp_path_factory):
    device = "nccl" if request.config.getoption("--nccl") else "cpu"

    @cache
    def folder(family):
        if family not in RESHAPED:
            return checkpoints[family]
        write_checkpoint(RESHAPED[family], path := tmp_path_factory.mktemp("reshaped"))
        return path

    def job(model, overrides=(), mask_bits=tuning.MASK_BITS):
        family, own = MODELS.get(model, (model, []))
        return update, [*on_checkpoint(folder(family)), *own, *overrides], mask_bits

    @cache
    def results(is_nightly):
        cases = NIGHTLY if is_nightly else CASES
        alone = on_ranks(1, {model: job(model) for model, _ in cases.values()}, device)
        mask_bits = 0 if is_nightly else tuning.MASK_BITS  # with 0, every mask stays as ranges
        divided = on_ranks(4, {name: job(*case, mask_bits) for name, case in cases.items()}, device)
        return {name: (Outcome.of(divided[name]), Outcome.of(alone[model])) for name, (model, _) in cases.items()}

    return results


@pytest.mark.parametrize("case", [*CASES, *(pytest.param(name, marks=pytest.mark.nightly) for name in NIGHTLY)])
def test_matches_one_rank(launch, case):
    actual, expected = launch(case in NIGHTLY)[case]
    for sample, logprobs in expected.logprobs.items():
        np.testing.assert_allclose(actual.logprobs[sample], logprobs, atol=1e-4)
    error, name = worst_error(actual.gradients, expected.gradients)
    assert error < 1e-4, name


def saved_bytes(device, overrides):
    """What autograd keeps of one micro-batch, and what `check` predicts for attention."""
    rank, storages = Rank(device, overrides), {}
    batch, spec = rank.share(rank.samples(1))[0], rank.spec

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        rank.trainer.forward_backward([batch], SAMPLING, WeightedLoss(1))
    predicted = Pass(spec.model.architecture, spec.config, spec.layout, 0, len(batch.tokens), filters=False)
    return np.array([sum(own.nbytes() for own in storages.values()), 4 * predicted._blocks(0)["core_attn"].kept])


@pytest.mark.nightly
def test_check_predicts_what_a_ring_saves(checkpoints):
    base = on_checkpoint(checkpoints["qwen3"])
    jobs = {comm: (saved_bytes, base + megatron(cp=2, cp_comm_type=comm)) for comm in ("all_gather", "p2p")}
    for gathering, ring in zip(*on_ranks(2, jobs).values(), strict=True):
        actual, predicted = gathering - ring
        assert actual == predicted > 0
