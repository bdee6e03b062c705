from dataclasses import replace

import numpy as np
import pytest

from nemo_rl.data.packing import Packing
from nemo_rl.records.replay import Replay
from nemo_rl.records.trajectory import Sample
from tests.support.models import random_samples, with_routes
from tests.support.packing import pack


@pytest.mark.parametrize("seed", range(40))
def test_every_label_is_scored_once_with_exactly_its_own_context(seed):
    rng = np.random.default_rng(seed)
    samples = random_samples(seed, groups=rng.integers(1, 7), group_size=rng.integers(1, 6))
    samples = with_routes(samples, seed) if seed % 3 else samples
    for sample in samples[1::4] if seed % 3 else ():
        sample.replay.routed_experts[rng.integers(len(sample.replay.routed_experts))] += 1
    ranks, multiple = int(rng.integers(1, 6)), int(rng.choice([1, 2, 8]))
    packing = Packing(int(rng.integers(5, 20)) * 8, None, multiple) if seed % 2 else Packing(None, 3, multiple)
    by_rank, seen = pack(samples, packing, ranks), []
    assert len(by_rank) == ranks and len({len(batches) for batches in by_rank}) == 1
    for batch in (batch for batches in by_rank for batch in batches):
        assert len(batch.tokens) % multiple == 0 and 0 < len(batch.tokens) <= (packing.max_tokens or 999)
        assert len(batch.samples) <= (packing.max_samples or 999)
        spans, previous = batch.visible_spans(), batch.previous_tokens()
        for index, pairs in batch.split(np.arange(len(batch.scored))).items():
            sample = samples[index]
            seen.append(index)
            assert np.array_equal(batch.columns["weight"][pairs], sample.columns["weight"])
            for pair, place in zip(pairs, np.flatnonzero(sample.loss_mask), strict=True):
                a, b, c, d = spans[batch.scored[pair]]
                context = np.r_[a:b, c:d]
                assert batch.tokens[context].tolist() == [*sample.prompt, *sample.response[:place]]
                assert batch.positions[context].tolist() == list(range(len(context)))
                assert sample.replay.routed_experts is None or np.array_equal(
                    batch.replay.routed_experts[context], sample.replay.routed_experts[: len(context)]
                )
                assert batch.labels[pair] == sample.response[place]
                assert previous[batch.scored[pair]] == [-1, *context][-2]
    assert sorted(seen) == list(range(len(samples)))


def group(prompt, responses, length):
    return [Sample(prompt, np.ones(length, np.int32), np.ones(length, bool)) for _ in range(responses)]


def test_a_groups_prompt_is_computed_once():
    ((batch,),) = pack(group(np.arange(101, dtype=np.int32), 8, 5), Packing(1000, None), 1)
    assert len(batch.tokens) == 100 + 8 * 5


@pytest.mark.parametrize(("differs_at", "tokens"), [(490, 490 + 8 * 15), (499, 499 + 8 * 6), (10, 2 * 500 + 8 * 5)])
def test_a_prompt_is_shared_as_far_as_it_was_routed_alike(differs_at, tokens):
    samples = group(np.arange(501, dtype=np.int32), 8, 5)
    samples = [replace(sample, replay=Replay(np.zeros((505, 3, 2), np.uint8))) for sample in samples]
    samples[3].replay.routed_experts[differs_at] = 1
    ((batch,),) = pack(samples, Packing(9999, None), 1)
    assert len(batch.tokens) == tokens


def test_ranks_get_about_as_many_tokens_even_from_one_group():
    for samples in (random_samples(0, groups=64), group(np.arange(9, dtype=np.int32), 16, 50)):
        loads = [sum(len(batch.tokens) for batch in batches) for batches in pack(samples, Packing(999, None), 4)]
        assert max(loads) < 1.1 * min(loads)
