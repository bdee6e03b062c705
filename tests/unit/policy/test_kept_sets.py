"""Log-probabilities over the sampler's kept sets, against float64."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from nemo_rl.policy.layers.head import kept_logprobs, label_logprobs
from nemo_rl.policy.layers.mesh import Axis
from nemo_rl.records.replay import KeptSets, Replay
from nemo_rl.records.sampling import Sampling
from tests.support.models import VOCAB, gradients_by_stored_name, load_reference
from tests.support.ranks import on_ranks
from tests.support.recipes import megatron, on_checkpoint
from tests.support.training import Outcome, Rank, worst_error
from tests.support.trees import SPLIT, WHOLE, random_trees, separate_paths

TOP_K = Sampling(0.7, top_k=20)


def random_sets(rng, labels, vocabulary, unrecorded=0.0):
    """They have nothing to do with the logits, so a trainer that computed its own would show."""
    sets = [np.union1d(rng.integers(vocabulary, size=rng.integers(12)), label) for label in labels]
    return KeptSets.of([rng.permutation(own)[: len(own) * (rng.random() >= unrecorded)] for own in sets])


def in_float64(logits, labels, sets, sampling):
    """[labels, 2]. A label without a set gets the top k, and all that is at least as likely as itself."""
    rows = []
    for row, label, kept in zip(logits.double(), labels, np.split(sets.tokens, sets.sizes.cumsum()), strict=False):
        row = row / sampling.temperature
        own = row[kept.tolist()] if len(kept) else row[row >= min(row.topk(sampling.top_k).values[-1], row[label])]
        rows.append(row[label] - torch.stack([own.logsumexp(0), row.logsumexp(0)]))
    return torch.stack(rows)


def head_case(seed, rows, device="cpu", dtype=torch.float32, vocabulary=700):
    rng = np.random.default_rng(seed)
    inputs = [torch.tensor(rng.normal(size=(count, 16)) / 2).to(device, dtype) for count in (rows, vocabulary)]
    labels = rng.integers(vocabulary, size=rows)
    return [tensor.requires_grad_() for tensor in inputs], labels, random_sets(rng, labels, vocabulary)


def over_sets(inputs, labels, sets, temperature, chunk=None):
    tensors = (torch.tensor(values, device=inputs[0].device) for values in (labels, sets.tokens, sets.sizes))
    return kept_logprobs(*inputs, *tensors, temperature, Axis(), chunk)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("rows", "chunk"), [(1, None), (9, 2), (40, None), (40, 9)])
def test_both_logprobs_and_their_gradients_are_those_of_float64(rows, chunk, device):
    inputs, labels, sets = head_case(rows, rows, device)
    weights = torch.randn(rows, 2, generator=torch.Generator().manual_seed(0)).to(device)
    exact = in_float64(inputs[0].double() @ inputs[1].double().T, labels, sets, TOP_K)
    ours = over_sets(inputs, labels, sets, TOP_K.temperature, chunk)
    actual, expected = ([out.float(), *torch.autograd.grad((out * weights).sum(), inputs)] for out in (ours, exact))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    assert not ours[sets.sizes == 1, 0].any()


def test_a_confident_tokens_gradient_survives_bfloat16():
    logits = torch.tensor([[8.0, 0, 1, 0]], dtype=torch.bfloat16, requires_grad=True)
    inputs = [logits, torch.eye(4, dtype=torch.bfloat16)]
    over_sets(inputs, np.array([0]), KeptSets.of([np.array([0, 1])]), 1.0)[0, 0].backward()
    rest = 1 / (1 + np.exp(8))
    assert logits.grad[0].tolist() == pytest.approx([rest, -rest, 0, 0], rel=0.01)


def test_a_token_at_the_edge_of_the_nucleus_costs_only_the_trainer_that_recomputes_it():
    sampler, trainer = torch.tensor([[0.6, 0.299, 0.101], [0.6, 0.301, 0.099]]).log()[:, None]
    inputs, label, top_p = [trainer, torch.eye(3)], np.array([0]), Sampling(top_p=0.9)
    own = label_logprobs(*inputs, torch.tensor(label), top_p, Axis(), None)[0, 0]
    replayed = over_sets(inputs, label, KeptSets.of([np.arange(3)]), 1.0)[0, 0]
    assert abs(own - sampler[0, 0]) > 0.1 and abs(replayed - sampler[0, 0]) < 1e-6


def trees(unrecorded):
    rng = np.random.default_rng(0)
    return [
        replace(s, replay=Replay(kept_sets=random_sets(rng, s.response[s.loss_mask], VOCAB, unrecorded)))
        for s in random_trees(1)
    ]


def one_update(device, overrides, unrecorded):
    rank = Rank(device, overrides)
    rank.samples = lambda _: trees(unrecorded)
    return rank.update(1, TOP_K)


CHUNKED = ["policy.logprob_chunk_size=5"]
CASES = {  # ranks, overrides, and the share of sets that were too large to record
    "whole": (1, WHOLE, 0),
    "split, some unrecorded": (1, SPLIT + CHUNKED, 0.3),
    "none recorded": (1, WHOLE, 1),
    "tp2": (2, WHOLE + CHUNKED + megatron(tp=2), 0),
    "tp2, some unrecorded": (2, SPLIT + megatron(tp=2), 0.3),
    "cp2": (2, WHOLE + megatron(cp=2), 0),
    "cp2, some unrecorded": (2, SPLIT + megatron(cp=2), 0.3),
    "pp2, some unrecorded": (2, SPLIT + megatron(pp=2), 0.3),
}


@pytest.fixture(scope="module")
def runs(checkpoints):
    @cache
    def results(ranks):
        model = on_checkpoint(checkpoints["qwen3"])
        jobs = {name: (one_update, model + own, share) for name, (count, own, share) in CASES.items() if count == ranks}
        return on_ranks(ranks, jobs, "cpu")

    return results


@cache
def transformers_side(folder, unrecorded):
    model, samples, logprobs = load_reference(folder).double(), trees(unrecorded), []
    tokens = sum(sample.loss_mask.sum() for sample in samples)
    for sample in samples:
        logprobs.append(np.zeros(sample.loss_mask.sum()))
        for path, labels in separate_paths(sample):
            logits = model(torch.tensor(np.r_[path.prompt, path.response[:-1]]).long()[None]).logits[0, path.loss_mask]
            own = in_float64(logits, path.response[path.loss_mask], path.replay.kept_sets, TOP_K)[:, 0]
            (own @ torch.tensor(path.columns["weight"]).double() / tokens).backward()
            logprobs[-1][labels] = own.detach()
    return logprobs, gradients_by_stored_name(model)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_trees_train_over_their_kept_sets_at_every_layout(runs, checkpoints, case):
    ranks, _, unrecorded = CASES[case]
    ours, (logprobs, gradients) = Outcome.of(runs(ranks)[case]), transformers_side(checkpoints["qwen3"], unrecorded)
    for index, own in enumerate(logprobs):
        np.testing.assert_allclose(ours.logprobs[index], own, atol=1e-4, rtol=0)
    assert worst_error(ours.gradients, gradients)[0] < 1e-4
