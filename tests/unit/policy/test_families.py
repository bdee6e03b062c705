"""Each family against transformers, against itself on several ranks, and exported. All in float32."""

import numpy as np
import pytest
import torch

from nemo_rl.checkpointing.export import export
from tests.support.families import save_and_update
from tests.support.models import (
    FAMILIES,
    gradients_by_stored_name,
    load_reference,
    random_samples,
    read_tensors,
    reference_logprobs,
)
from tests.support.ranks import on_ranks
from tests.support.recipes import megatron, on_checkpoint
from tests.support.saving import store_at
from tests.support.training import SAMPLING, Outcome, total, two_updates, whole, worst_error

pytestmark = pytest.mark.slow

TWO_UPDATES = ("llama", "qwen2", "glm5.2")
# Beside TP 2 x PP 2 x EP 2. With TP 4, two ranks share each key-value head.
FURTHER_LAYOUTS = {
    "olmo2": megatron(tp=4),
    "qwen3.5": [*megatron(tp=4, activation_checkpointing="true"), "policy.sequence_packing.enabled=false"],
    "gpt-oss": megatron(tp=2, cp=2, ep=2, etp=2),
    "deepseek-v3.2": megatron(cp=2, ep=4),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


@pytest.fixture(scope="module")
def on_four_ranks(checkpoints, saved):
    jobs = {}
    for family, config in FAMILIES.items():
        layout = megatron(tp=2, pp=2, ep=1 + ("num_experts_per_tok" in config))
        jobs[family, 0] = save_and_update, on_checkpoint(checkpoints[family]) + layout, saved / family
    for family, layout in FURTHER_LAYOUTS.items():
        jobs[family, 1] = save_and_update, on_checkpoint(checkpoints[family]) + layout
    return on_ranks(4, jobs)


@pytest.fixture(scope="module", params=["cpu", pytest.param("nccl", marks=pytest.mark.gpu)])
def runs(request, checkpoints):
    jobs = {
        family: (two_updates if family in TWO_UPDATES else save_and_update, on_checkpoint(checkpoints[family]))
        for family in FAMILIES
    }
    return {family: ranks[0] for family, ranks in on_ranks(1, jobs, request.param).items()}


def reference_pass(model, step):
    samples = random_samples(step)
    logprobs = [reference_logprobs(model, sample, SAMPLING.temperature) for sample in samples]
    weights = torch.tensor(np.concatenate([sample.columns["weight"] for sample in samples]))
    (torch.cat(logprobs) * weights).mean().backward()
    return logprobs


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(runs, on_four_ranks, checkpoints, saved, tmp_path, family):
    model, ours = load_reference(checkpoints[family]), Outcome.of([runs[family][1]])
    for index, expected in enumerate(reference_pass(model, 1)):
        np.testing.assert_allclose(ours.logprobs[index], expected.detach(), atol=1e-4, rtol=0)
    error, name = worst_error(ours.gradients, gradients_by_stored_name(model))
    assert error < 1e-4, name

    for ranks in (ranks for (own, _), ranks in on_four_ranks.items() if own == family):
        divided = Outcome.of([rank[1] for rank in ranks])
        for index, expected in ours.logprobs.items():
            np.testing.assert_allclose(divided.logprobs[index], expected, atol=1e-4, rtol=0)
        error, name = worst_error(divided.gradients, ours.gradients)
        assert error < 1e-4 and divided.grad_norm == pytest.approx(ours.grad_norm, rel=1e-4), name
        assert all(actual == predicted for actual, predicted in (rank["held"] for rank in ranks))

    export(store_at(saved / family).newest_first()[0], tmp_path / "model", file_bytes=200_000)
    original = {k.replace(".language_model", ""): v for k, v in read_tensors(checkpoints[family]).items()}
    torch.testing.assert_close(read_tensors(tmp_path / "model"), original, rtol=0, atol=0)
    sample = random_samples(1)[-1]
    assert torch.equal(*(reference_logprobs(own, sample) for own in (load_reference(tmp_path / "model"), model)))


@pytest.mark.parametrize("family", ["qwen2", "glm5.2"])
def test_two_clipped_updates_match_torch_adamw(runs, checkpoints, family):
    model = load_reference(checkpoints[family])
    matrices, vectors = ([p for p in model.parameters() if (p.dim() > 1) == kind] for kind in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, eps=1e-3)
    for step in (1, 2):
        optimizer.zero_grad()
        reference_pass(model, step)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        assert norm > 0.5 and runs[family][step]["update"].grad_norm == pytest.approx(norm.item(), rel=1e-4)
        optimizer.step()
    for parameter in model.parameters():
        parameter.grad = parameter.data
    expected = gradients_by_stored_name(model)
    ours, start = whole([runs[family][2]["weights"]]), whole([runs[family]["start"]])
    error, name = worst_error({name: ours[name] for name in expected}, expected, start)
    assert error < 1e-3, name


@pytest.mark.parametrize("family", ["llama", "glm5.2"])
def test_the_reference_is_the_starting_model_and_leaves_the_policy_as_it_was(runs, family):
    run = runs[family]
    for index, logprobs in total([run["reference"]]).logprobs.items():
        np.testing.assert_allclose(logprobs, run[1]["pass"].logprobs[index], atol=1e-5)
    assert worst_error(whole([run["end"]]), whole([run[2]["weights"]]))[0] == 0
