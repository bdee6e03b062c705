"""The families with linear attention, Mamba or other names: against transformers and PEFT, and on four ranks."""

import numpy as np
import pytest
import torch

from nemo_rl.checkpointing.export import export, export_adapter
from tests.support.adapters import Float64, in_peft, trained_adapter
from tests.support.families import save_and_update
from tests.support.models import (
    NIGHTLY_FAMILIES,
    gradients_by_stored_name,
    load_reference,
    random_samples,
    read_tensors,
    reference_logprobs,
)
from tests.support.ranks import on_ranks
from tests.support.recipes import megatron, on_checkpoint
from tests.support.saving import store_at
from tests.support.training import Outcome, Rank, whole, worst_error
from tests.unit.policy.test_families import reference_pass
from tests.unit.policy.test_trees import SPLIT, WHOLE, one_update, transformers_side

pytestmark = pytest.mark.slow
each_family = pytest.mark.parametrize("family", NIGHTLY_FAMILIES)


def layouts_of(family):
    has_experts = "num_experts_per_tok" in NIGHTLY_FAMILIES[family]
    return [
        megatron(tp=2, pp=2, ep=1 + has_experts),
        megatron(tp=2, cp=2, ep=1 + has_experts, etp=1 + has_experts, activation_checkpointing="true"),
        [*megatron(cp=4, ep=1 + 3 * has_experts), "policy.sequence_packing.enabled=false"],
        megatron(tp=4),
    ]


@pytest.fixture(scope="module", params=["cpu", pytest.param("nccl", marks=pytest.mark.gpu)])
def alone(request, checkpoints):
    jobs = {family: (save_and_update, on_checkpoint(checkpoints[family])) for family in NIGHTLY_FAMILIES}
    return {family: Outcome.of([ranks[0][1]]) for family, ranks in on_ranks(1, jobs, request.param).items()}


def assert_alike(outcome, logprobs, gradients):
    for index, expected in logprobs:
        np.testing.assert_allclose(outcome.logprobs[index], torch.as_tensor(expected).detach(), atol=1e-4, rtol=0)
    error, name = worst_error(outcome.gradients, gradients())
    assert error < 1e-4, name


@each_family
def test_logprobs_and_gradients_are_transformers(alone, checkpoints, family):
    model = load_reference(checkpoints[family])
    assert_alike(alone[family], enumerate(reference_pass(model, 1)), lambda: gradients_by_stored_name(model))


@pytest.mark.nightly
@each_family
def test_each_layout_equals_one_rank_and_the_export_is_the_checkpoint(checkpoints, tmp_path, family):
    base = on_checkpoint(checkpoints[family])
    ours = Outcome.of([on_ranks(1, {0: (save_and_update, base)})[0][0][1]])
    layouts = enumerate(layouts_of(family))
    jobs = {n: (save_and_update, base + layout, None if n else tmp_path / "saved") for n, layout in layouts}
    for ranks in on_ranks(4, jobs).values():
        assert_alike(Outcome.of([rank[1] for rank in ranks]), ours.logprobs.items(), lambda: ours.gradients)
        assert all(actual == predicted for actual, predicted in (rank["held"] for rank in ranks))

    export(store_at(tmp_path / "saved").newest_first()[0], tmp_path / "model", file_bytes=200_000)
    stored = read_tensors(checkpoints[family])
    original = {k.replace(".language_model", ""): v for k, v in stored.items() if ".visual." not in k}
    torch.testing.assert_close(read_tensors(tmp_path / "model"), original, rtol=0, atol=0)
    models = map(load_reference, (tmp_path / "model", checkpoints[family]))
    assert torch.equal(*(reference_logprobs(model, random_samples(1)[-1]) for model in models))


def start_of(device, overrides):
    return Rank(device, overrides).weights()


@pytest.mark.nightly
@each_family
def test_an_adapter_on_every_projection_is_float64s_and_pefts_and_is_read_back(checkpoints, tmp_path, family):
    targets = "[all-linear,experts.down_proj]" if "num_experts_per_tok" in NIGHTLY_FAMILIES[family] else "all-linear"
    base = [*on_checkpoint(checkpoints[family]), *trained_adapter(target_modules=targets)]
    jobs = {"start": (start_of, base), "update": (save_and_update, base + megatron(tp=2), tmp_path / "saved")}
    results = on_ranks(2, jobs)
    ours, start = Outcome.of([rank[1] for rank in results["update"]]), whole(results["start"])
    exact = Float64(checkpoints[family], start)
    assert_alike(ours, enumerate(reference_pass(exact, 1)), lambda: {k: v.grad for k, v in exact.factors.items()})

    export_adapter(store_at(tmp_path / "saved").newest_first()[0], tmp_path / "adapter")
    for index, expected in enumerate(reference_pass(in_peft(checkpoints[family], tmp_path / "adapter"), 1)):
        np.testing.assert_allclose(ours.logprobs[index], expected.detach(), atol=1e-4, rtol=0)
    if family == "nemotron3":
        return  # its experts' adapter is not read back
    restored = trained_adapter(target_modules=targets, restore_from=tmp_path / "adapter", lora_B_init_method="zero")
    (read_back,) = on_ranks(1, {0: (start_of, on_checkpoint(checkpoints[family]) + restored)})[0]
    torch.testing.assert_close(whole([read_back]), start, rtol=0, atol=0)


@pytest.mark.nightly
@pytest.mark.parametrize("family", ["nemotron3", "glm5.3-flash"])
def test_a_tree_has_the_gradients_of_its_separate_paths(checkpoints, family):
    """Its branches part within a convolution's reach, and within pools of keys."""
    jobs = {n: (one_update, on_checkpoint(checkpoints[family]) + size) for n, size in enumerate((WHOLE, SPLIT))}
    logprobs, gradients = transformers_side(checkpoints[family], replays=False)
    for records in on_ranks(1, jobs).values():
        assert_alike(Outcome.of(records), enumerate(logprobs), lambda: gradients)
