"""Routing replay against transformers with the same routed experts forced on it. test_layouts.py has the layouts."""

from functools import partial

import numpy as np
import pytest
import torch

from tests.support.models import (
    gradients_by_stored_name,
    load_reference,
    random_samples,
    reference_logprobs,
    with_routes,
)
from tests.support.ranks import on_ranks
from tests.support.recipes import REPLAY, megatron, on_checkpoint
from tests.support.training import SAMPLING, Outcome, two_updates, worst_error


@pytest.mark.parametrize("device", ["cpu", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_logprobs_gradients_and_the_rerouted_share_match_transformers(checkpoints, device):
    overrides = [*on_checkpoint(checkpoints["glm5.2"]), *REPLAY, *megatron(activation_checkpointing="true")]
    (run,) = on_ranks(1, {0: (two_updates, [*overrides, "policy.sequence_packing.enabled=false"])}, device)[0]
    ours, model, counts = Outcome.of([run[1]]), load_reference(checkpoints["glm5.2"]), np.zeros(2)

    def force(column, router, inputs, output):
        logits, _, own = output
        routed_experts = torch.tensor(sample.replay.routed_experts[:, column]).long()
        counts[:] += int((own[:-1].sort().values != routed_experts.sort().values).any(1).sum()), len(routed_experts)
        choices = torch.cat([routed_experts, own[-1:]])  # the last token predicts nothing
        weights = logits.sigmoid().gather(1, choices)
        return logits, weights / weights.sum(1, keepdim=True) * model.config.routed_scaling_factor, choices

    for column, layer in enumerate(model.model.layers[1:]):
        layer.mlp.gate.register_forward_hook(partial(force, column))
    samples = with_routes(random_samples(1), 1)
    tokens = sum(sample.loss_mask.sum() for sample in samples)
    for index, sample in enumerate(samples):
        logprobs = reference_logprobs(model, sample, SAMPLING.temperature)
        np.testing.assert_allclose(ours.logprobs[index], logprobs.detach(), atol=1e-4, rtol=0)
        (logprobs @ torch.tensor(sample.columns["weight"]) / tokens).backward()
    assert worst_error(ours.gradients, gradients_by_stored_name(model))[0] < 1e-4
    statistics = run[1]["pass"].statistics
    assert [statistics["rerouted_tokens"], statistics["replayed_tokens"]] == counts.tolist() and counts[0] < counts[1]
