"""Trees in micro-batches: what each label sees, what is shared, and how a large tree is split."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from nemo_rl.data import partition, prefix_tree
from nemo_rl.data.packing import Packing
from nemo_rl.records.replay import Replay
from nemo_rl.records.trajectory import Branch, Sample
from tests.support.packing import pack
from tests.support.trees import path_to, random_tree, random_trees, separate_paths


def routed_by_token(sample, rng):
    """Equal tokens are routed alike, but for the odd one."""
    tokens = np.r_[sample.prompt, sample.response][:-1]
    routed = (tokens + (rng.random(len(tokens)) < 0.02)).astype(np.uint8)
    return replace(sample, replay=Replay(np.tile(routed[:, None, None], (1, 2, 2))))


def size(by_rank):
    return sum(len(batch.tokens) for batches in by_rank for batch in batches if batch.samples)


@pytest.mark.parametrize("seed", range(60))
def test_every_label_of_a_tree_is_scored_once_with_exactly_its_own_path(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(prefix_tree, "LEAST_SHARED", int(rng.choice([1, 2, 4, 64])))
    samples = random_trees(seed, rng.integers(1, 6), rng.integers(1, 4), rng.integers(16), rng.choice([2, 200]), 24)
    samples = [routed_by_token(sample, rng) for sample in samples] if seed % 3 else samples
    samples += [path for path, _ in separate_paths(samples[0])]
    longest = max(len(path.response) for sample in samples for path, _ in separate_paths(sample))
    longest = max(longest, *(len(s.prompt) + len(s.response) for s in samples if not s.branches))
    limit = longest + int(rng.integers(100))
    packing = Packing(limit, None) if seed % 4 else Packing(None, 2, longest=limit)
    times = [np.zeros(sample.loss_mask.sum()) for sample in samples]
    for batch in (batch for batches in pack(samples, packing, rng.integers(1, 4)) for batch in batches):
        assert len(batch.tokens) <= limit * (packing.max_samples or 1)
        spans, previous = batch.visible_spans(), batch.previous_tokens()
        for index, numbers in batch.split(np.arange(1, len(batch.scored) + 1)).items():
            sample, own = samples[index], numbers[numbers > 0] - 1
            times[index] += numbers > 0
            assert numbers.all() or packing.may_split(sample)
            assert np.array_equal(batch.columns["weight"][own], sample.columns["weight"][numbers > 0])
            tokens = np.r_[sample.prompt, sample.response]
            for label, place in zip(own, np.flatnonzero(sample.loss_mask)[numbers > 0], strict=True):
                *path, last = path_to(sample, len(sample.prompt) + place)
                context = np.concatenate([np.arange(*ends) for ends in spans[batch.scored[label]].reshape(-1, 2)])
                assert np.array_equal(batch.tokens[context], tokens[path]) and batch.labels[label] == tokens[last]
                assert batch.positions[context].tolist() == list(range(len(path)))
                assert previous[context].tolist() == [-1, *context[:-1]]
                assert np.array_equal(batch.tokens[context[:-1] + 1], tokens[path[1:]])  # what the MTP layer embeds
                if sample.replay.routed_experts is not None:
                    assert np.array_equal(batch.replay.routed_experts[context], sample.replay.routed_experts[path])
    assert all((own == 1).all() for own in times)


def distinct_inputs(samples):
    """A token is computed once for each different token that follows it."""
    paths = [(*path.prompt, *path.response) for sample in samples for path, _ in separate_paths(sample)]
    return {path[:stop] for path in paths for stop in range(2, len(path) + 1)}


@pytest.mark.parametrize("seed", range(20))
def test_every_shared_prefix_is_computed_once(seed, monkeypatch):
    monkeypatch.setattr(prefix_tree, "LEAST_SHARED", 1)
    samples = random_trees(seed, groups=4, group_size=3, vocab=3)
    assert size(pack(samples, Packing(9999, None), 1)) == len(distinct_inputs(samples))


def test_separate_calls_share_their_history_and_stay_on_one_rank():
    rng = np.random.default_rng(0)
    histories = rng.integers(1000, size=(4, 3000), dtype=np.int32)
    calls = [Sample.scoring(own[:at], own[at : at + 100]) for own in histories for at in range(2000, 3000, 300)]
    assert size(pack(calls, Packing(4000, None), 2)) == 4 * 2999


def test_a_short_match_makes_no_segment():
    rng, start = np.random.default_rng(0), np.arange(prefix_tree.LEAST_SHARED, dtype=np.int32)
    prompts = [np.r_[start, 1000 + own, rng.integers(1000, size=99)].astype(np.int32) for own in range(3)]
    samples = [
        Sample.scoring(p, np.r_[start[1:], 1000 + own, 1, 2].astype(np.int32)) for p in prompts for own in (0, 1)
    ]
    ((batch,),) = pack(samples, Packing(9999, None), 1)
    assert [segment.stop - segment.start for segment in batch.segments] == [163, 66, 66] * 3 + [0]


def test_a_deep_tree_needs_few_ranges_of_keys():
    """Each call's response is left behind as the history goes on, 2,000 times."""
    branches = tuple(Branch(start, start - 3) for start in range(8, 8000, 4))
    sample = Sample(np.arange(4), np.arange(4, 8000), np.arange(7996) % 4 > 1, branches=branches)
    ((batch,),) = pack([sample], Packing(9999, None), 1)
    assert batch.visible_spans().shape == (7999, 4)


def fewest_tokens(sample, limit):
    """Tries every division of the leaves."""
    labels = len(sample.prompt) + np.flatnonzero(sample.loss_mask)
    paths = {frozenset(path_to(sample, label)[1:]) for label in labels}
    leaves = [path for path in paths if not any(path < other for other in paths)]

    @cache
    def tokens(subset):
        chosen = [leaf for number, leaf in enumerate(leaves) if subset >> number & 1]
        count = len(frozenset().union(*chosen))
        return count if count <= limit or len(chosen) == 1 else np.inf

    @cache
    def fewest(subset):
        firsts = (own for own in range(1, subset + 1) if own & subset == own and own & subset & -subset)
        return min((tokens(own) + fewest(subset ^ own) for own in firsts), default=0)

    return fewest(2 ** len(leaves) - 1)


def test_a_large_tree_is_split_with_the_least_recomputation(monkeypatch):
    rng, least, greedy = np.random.default_rng(0), [], []
    for _ in range(60):
        sample = random_tree(rng, np.arange(rng.integers(8, 20)), rng.integers(3, 9), 14, 10**6)
        if rng.random() < 0.5:  # many children of one token make it bin packing
            sample = replace(sample, branches=tuple(Branch(b.start, rng.choice([5, 7])) for b in sample.branches))
        limit = int((len(sample.prompt) + len(sample.response)) * rng.uniform(0.4, 0.8))
        least.append(fewest_tokens(sample, limit))
        assert size(pack([sample], Packing(limit, None), 1)) == least[-1]
        with monkeypatch.context() as patch:
            patch.setattr(partition, "SEARCHED_PATHS", 0)
            greedy.append(size(pack([sample], Packing(limit, None), 1)))
    assert sum(greedy) < 1.01 * sum(least)


def test_the_search_finds_what_best_fit_misses():
    lengths, shared = [13, 13, 12, 12, 12, 12], [0, 10, 10, 10, 10, 10]
    assert len(partition.partition(lengths, shared, 17)) == 3
    assert [part.tokens for part in partition.best_partition(lengths, shared, 17)] == [17, 17]


@pytest.mark.parametrize("own_prompt", [0, 1])
def test_a_long_shared_prompt_leaves_no_rank_idle(own_prompt):
    prompts = [np.r_[:2000, number * own_prompt, :9].astype(np.int32) for number in range(8)]
    by_rank = pack([Sample.scoring(p, np.arange(n, n + 200)) for n, p in enumerate(prompts)], Packing(9999, None), 4)
    assert [len(batch.samples) for (batch,) in by_rank] == [2] * 4
