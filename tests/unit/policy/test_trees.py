"""Training on trees, against transformers on each path by itself, and against our own separate paths."""

from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

from nemo_rl.data import prefix_tree
from nemo_rl.records.replay import Replay
from tests.support.models import gradients_by_stored_name, load_reference, reference_logprobs
from tests.support.ranks import on_ranks
from tests.support.recipes import REPLAY, megatron, on_checkpoint
from tests.support.training import SAMPLING, Outcome, Rank, worst_error
from tests.support.trees import SPLIT, WHOLE, random_trees, separate_paths

MTP = megatron(mtp_num_layers=1, mtp_loss_scaling_factor=0.3)
UNPACKED = ["policy.sequence_packing.enabled=false"]
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("nccl", marks=pytest.mark.gpu)])


def trees(replays):
    """Paths go beyond the tiny models' `index_topk` and sliding window. The system prompt is routed alike."""
    samples, rng = random_trees(1, branches=9), np.random.default_rng(0)
    routes = rng.random((len(samples), 200, 3, 8)).argsort()[..., :2].astype(np.uint8)
    routes[:, :9] = routes[0, :9]
    lengths = [len(sample.prompt) + len(sample.response) - 1 for sample in samples]
    routed = [replace(s, replay=Replay(own[:n])) for s, own, n in zip(samples, routes, lengths, strict=True)]
    return routed if replays else samples


def one_update(device, overrides, separately=False):
    rank = Rank(device, overrides)
    samples = trees(rank.config.policy.router_replay.enabled)
    samples = [path for sample in samples for path, _ in separate_paths(sample)] if separately else samples
    rank.samples = lambda _: samples
    with patch.object(prefix_tree, "LEAST_SHARED", 4):
        return rank.update(1) | {"is_split": any(batch.whole for batch in rank.share(samples))}


def transformers_side(folder, replays):
    """Each tree's log-probabilities, and the gradients."""
    model, samples, logprobs = load_reference(folder), trees(replays), []

    def force(column, router, inputs, output):
        logits, _, own = output
        choices = torch.cat([torch.tensor(path.replay.routed_experts[:, column]).long(), own[-1:]])
        weights = logits.sigmoid().gather(1, choices)
        return logits, weights / weights.sum(1, keepdim=True) * model.config.routed_scaling_factor, choices

    for column, layer in enumerate(model.model.layers[1:] if replays else ()):
        layer.mlp.gate.register_forward_hook(partial(force, column))
    tokens = sum(sample.loss_mask.sum() for sample in samples)
    for sample in samples:
        logprobs.append(np.zeros(sample.loss_mask.sum()))
        for path, labels in separate_paths(sample):
            own = reference_logprobs(model, path, SAMPLING.temperature)
            (own @ torch.tensor(path.columns["weight"]) / tokens).backward()
            logprobs[-1][labels] = own.detach()
    return logprobs, gradients_by_stored_name(model)


# The checkpoint, and what changes the function.
MODELS = {
    "sparse": ("glm5.2", []),
    "replay": ("glm5.2", REPLAY),
    "dense": ("qwen2", []),
    "window": ("gpt-oss", []),
    "delta net": ("qwen3.5", []),
    "mtp": ("glm5.2", REPLAY + MTP),
}
CASES = {f"{model} {name}": (1, model, size) for model in MODELS for name, size in (("whole", WHOLE), ("split", SPLIT))}
CASES |= {
    "sparse unpacked": (1, "sparse", SPLIT + UNPACKED),
    "sparse cp2": (2, "sparse", WHOLE + megatron(cp=2)),
    "replay cp2 split": (2, "replay", SPLIT + megatron(cp=2, activation_checkpointing="true")),
    "replay pp2": (2, "replay", WHOLE + megatron(pp=2)),
    "replay dp2 split": (2, "replay", SPLIT + megatron(ep=2)),
    "window cp2": (2, "window", WHOLE + megatron(cp=2)),
    "window cp2 ring": (2, "window", WHOLE + megatron(cp=2, cp_comm_type="p2p")),
    "delta net cp2 ulysses": (2, "delta net", WHOLE + megatron(cp=2, cp_comm_type="a2a")),
    "delta net tp2": (2, "delta net", WHOLE + megatron(tp=2)),
    "mtp cp2": (2, "mtp", WHOLE + megatron(cp=2)),
    "mtp pp2 split": (2, "mtp", SPLIT + megatron(pp=2)),
}


@pytest.fixture(scope="module")
def runs(checkpoints):
    def job(model, overrides, separately=False):
        family, own = MODELS[model]
        return one_update, [*on_checkpoint(checkpoints[family]), *own, *overrides], separately

    @cache
    def results(ranks, device):
        jobs = {name: job(*case) for name, (count, *case) in CASES.items() if count == ranks}
        return on_ranks(ranks, jobs | ({"mtp paths": job("mtp", UNPACKED, True)} if ranks == 1 else {}), device)

    return results


@pytest.fixture(scope="module")
def expected(checkpoints, runs):
    @cache
    def of(model, device):
        family, own = MODELS[model]
        logprobs, gradients = transformers_side(checkpoints[family], bool(own))
        if model == "mtp":  # transformers has no MTP layer, and test_mtp.py checks ours on sequences
            gradients = Outcome.of(runs(1, device)["mtp paths"]).gradients
        return logprobs, gradients

    return of


@pytest.mark.slow
@each_device
@pytest.mark.parametrize("case", CASES)
def test_a_tree_has_the_gradients_of_its_separate_paths(runs, expected, case, device):
    ranks, model, overrides = CASES[case]
    records = runs(ranks, device)[case]
    ours, (logprobs, gradients) = Outcome.of(records), expected(model, device)
    assert any(record["is_split"] for record in records) or SPLIT[0] not in overrides
    for index, own in enumerate(logprobs):
        np.testing.assert_allclose(ours.logprobs[index], own, atol=1e-4, rtol=0)
    limit = 3e-5 if model == "delta net" else 1e-5  # a recurrent state carries its rounding on
    assert worst_error(ours.gradients, gradients)[0] < (limit if device == "cpu" else 1e-4)
