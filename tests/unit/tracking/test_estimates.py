"""pass@k against a count of subsets, and the intervals against how often they hold the truth."""

import math
from fractions import Fraction
from itertools import combinations

import numpy as np
import pytest

from nemo_rl.tracking.estimates import difference_estimate, mean_estimate, pass_at_k

TRIALS = 1000  # a coverage of 0.95 has a standard error of 0.007


def test_pass_at_k_is_the_share_of_subsets_with_a_solved_response():
    for n in range(1, 9):
        for k in range(1, n + 1):
            subsets = list(combinations(range(n), k))
            counted = [sum(min(subset) < solved for subset in subsets) / len(subsets) for solved in range(n + 1)]
            assert pass_at_k(n, k).tolist() == pytest.approx(counted, abs=1e-15)
        assert pass_at_k(n, n).tolist() == [0] + [1] * n


@pytest.mark.parametrize("k", [1, 7, 512, 2000])
def test_pass_at_k_is_exact_where_the_binomials_overflow_a_float(k):
    for solved in (1, 2, 30, 1999):
        exact = 1 - Fraction(math.comb(2000 - solved, k), math.comb(2000, k))
        assert pass_at_k(2000, k)[solved] == pytest.approx(float(exact), rel=1e-11)


@pytest.mark.parametrize("chance", [0.01, 0.3, 0.9])
def test_pass_at_k_is_unbiased(chance):
    weights = [math.comb(16, solved) * chance**solved * (1 - chance) ** (16 - solved) for solved in range(17)]
    for k in range(1, 17):
        assert pass_at_k(16, k) @ weights == pytest.approx(1 - (1 - chance) ** k)


@pytest.mark.parametrize("prompts", [10, 30, 256])
def test_one_response_a_prompt_keeps_its_exact_coverage_at_every_accuracy(prompts):
    intervals = [mean_estimate(1.0 * (np.arange(prompts) < solved), 0, 1) for solved in range(prompts + 1)]
    coverages = [
        sum(
            math.comb(prompts, solved) * truth**solved * (1 - truth) ** (prompts - solved)
            for solved, interval in enumerate(intervals)
            if interval.low <= truth <= interval.high
        )
        for truth in np.linspace(0.001, 0.999, 200)
    ]
    assert min(coverages) > 0.92 and 0.95 < np.mean(coverages) < 0.97


def true_pass_at_k(a, b, k):
    """Over prompts whose chances of being solved are Beta(a, b)."""
    return 1 - math.prod((b + i) / (a + b + i) for i in range(k))


def coverage(estimates, truth):
    return np.mean([estimate.low <= truth <= estimate.high for estimate in estimates])


@pytest.mark.parametrize(
    ("prompts", "a", "b", "k", "at_most"),
    [
        (30, 0.3, 0.3, 1, 0.98),  # most prompts are nearly always or nearly never solved
        (30, 0.3, 0.7, 4, 0.98),
        (30, 0.3, 0.7, 16, 0.98),
        (30, 10, 90, 1, 1),  # all are about equally hard
        (30, 0.02, 1, 1, 1),  # near 0
        (30, 0.02, 1, 16, 1),
        (30, 1, 0.05, 1, 1),  # near 1
        (30, 2, 1, 8, 1),
        (500, 0.5, 1, 1, 0.975),
        (500, 0.01, 1, 4, 0.99),
    ],
)
def test_an_interval_holds_the_true_pass_at_k_95_times_in_100(prompts, a, b, k, at_most):
    rng = np.random.default_rng(0)
    solved = rng.binomial(16, rng.beta(a, b, (TRIALS, prompts)))
    estimates = [mean_estimate(scores, 0, 1) for scores in pass_at_k(16, k)[solved]]
    assert 0.93 <= coverage(estimates, true_pass_at_k(a, b, k)) <= at_most
    assert all(0 <= low <= value <= high <= 1 for value, low, high in estimates)


@pytest.mark.parametrize(
    ("prompts", "a", "b", "n", "learnt", "at_most"),
    [
        (30, 0.3, 0.3, 1, 0, 0.99),
        (30, 0.3, 0.3, 1, 0.3, 0.99),
        (30, 0.3, 0.7, 16, 0.3, 0.99),
        (30, 0.02, 1, 1, 0.05, 1),  # near 0, where often no prompt differs
        (30, 0.02, 1, 16, 0.1, 1),
        (30, 1, 0.05, 16, 0.5, 1),  # near 1
        (30, 0.02, 1, 1, 0.97, 1),  # a difference near 1
        (500, 0.3, 0.7, 4, 0.05, 0.98),
    ],
)
def test_a_paired_interval_holds_the_true_difference_95_times_in_100(prompts, a, b, n, learnt, at_most):
    """The second model always solves a share `learnt` of the prompts, and is like the first on the rest."""
    rng = np.random.default_rng(0)
    before = rng.beta(a, b, (TRIALS, prompts))
    after = np.where(rng.random(before.shape) < learnt, 1, before)
    estimates = [difference_estimate(own, 1) for own in (rng.binomial(n, after) - rng.binomial(n, before)) / n]
    assert 0.93 <= coverage(estimates, learnt * b / (a + b)) <= at_most
    assert all(-1 <= low <= value <= high <= 1 for value, low, high in estimates)


def test_pairing_shows_a_gain_that_the_two_intervals_hide():
    before = np.linspace(0, 0.9, 200)
    assert mean_estimate(before + 0.04, 0, 1).low < mean_estimate(before, 0, 1).high
    assert difference_estimate(np.full(200, 0.04), 1).low > 0
