"""Each family against transformers, in float32."""

import numpy as np
import pytest
import torch

from tests.support.models import FAMILIES, gradients_by_stored_name, load_reference, random_samples, reference_logprobs
from tests.support.ranks import on_ranks
from tests.support.recipes import on_checkpoint
from tests.support.training import SAMPLING, Outcome, total, two_updates, whole, worst_error


@pytest.fixture(scope="module", params=["cpu", pytest.param("nccl", marks=pytest.mark.gpu)])
def runs(request, checkpoints):
    jobs = {family: (two_updates, on_checkpoint(checkpoints[family])) for family in FAMILIES}
    return {family: ranks[0] for family, ranks in on_ranks(1, jobs, request.param).items()}


def reference_pass(model, step):
    samples = random_samples(step)
    logprobs = [reference_logprobs(model, sample, SAMPLING.temperature) for sample in samples]
    weights = torch.tensor(np.concatenate([sample.columns["weight"] for sample in samples]))
    (torch.cat(logprobs) * weights).mean().backward()
    return logprobs


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_and_gradients_match_transformers(runs, checkpoints, family):
    model, ours = load_reference(checkpoints[family]), Outcome.of([runs[family][1]])
    for index, expected in enumerate(reference_pass(model, 1)):
        np.testing.assert_allclose(ours.logprobs[index], expected.detach(), atol=1e-4, rtol=0)
    error, name = worst_error(ours.gradients, gradients_by_stored_name(model))
    assert error < 1e-4, name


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
