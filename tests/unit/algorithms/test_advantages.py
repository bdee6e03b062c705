import numpy as np
import pytest

from nemo_rl.algorithms.advantages import shaped_reward, to_samples
from tests.support.groups import group, trajectory
from tests.support.recipes import tiny

LEAVE_ONE_OUT = tiny("grpo.use_leave_one_out_baseline=true").grpo
MEAN = tiny().grpo
UNSCALED = tiny("grpo.normalize_rewards=false").grpo


def of(rewards, config):
    return np.array([scored.advantage for scored in to_samples([group(*rewards)], config)])


def test_one_success_in_eight():
    assert of([1] + [0] * 7, LEAVE_ONE_OUT)[:2] == pytest.approx([1.0, -0.378], abs=1e-3)
    assert of([1] + [0] * 7, MEAN)[:2] == pytest.approx([2.475, -0.354], abs=1e-3)


@pytest.mark.parametrize("rewards", [[0, 0, 1], [0.7] * 7 + [0.1], [0.1 + 0.2, 0.3, 0.3, 1], [1, 0.9999, 1, 0], [0, 1]])
def test_leaving_one_out_never_gives_thousands(rewards):
    assert 0.1 < np.abs(of(rewards, LEAVE_ONE_OUT)).max() < 3


@pytest.mark.parametrize("config", [LEAVE_ONE_OUT, MEAN, UNSCALED])
@pytest.mark.parametrize("rewards", [[0.7] * 8, [0.1] * 3, [5.0], []])
def test_equal_rewards_give_exactly_zero(config, rewards):
    assert of(rewards, config).tolist() == [0] * len(rewards)


@pytest.mark.parametrize("seed", range(20))
def test_against_the_definition(seed):
    rewards = np.random.default_rng(seed).normal(size=4 + seed)
    peers = [np.delete(rewards, index) for index in range(len(rewards))]
    expected = [(reward - own.mean()) / (own.std(ddof=1) + 1e-6) for reward, own in zip(rewards, peers, strict=True)]
    assert of(rewards, LEAVE_ONE_OUT) == pytest.approx(expected)
    assert of(rewards, MEAN) == pytest.approx((rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6))


def test_groups_are_apart():
    groups = [group(0, 1), group(1, 1, 1), group(1)]
    assert [entry.advantage for entry in to_samples(groups, UNSCALED)] == [-0.5, 0.5, 0, 0, 0, 0]


def test_clipping_comes_last():
    config = tiny("grpo.advantage_clip_low=-0.1", "grpo.advantage_clip_high=2").grpo
    assert of([1] + [0] * 7, config)[:2].tolist() == [2, -0.1]


def test_what_is_masked_and_what_still_counts_in_the_baseline():
    config = tiny("grpo.overlong_filtering=true", "grpo.normalize_rewards=false").grpo
    scored = to_samples([group(3, trajectory(0, finish_reason="length"), None, trajectory(0, length=0))], config)
    assert [entry.sample is not None for entry in scored] == [True, False, False, False]
    assert scored[0].sample.columns["advantage"] == 2


def test_scaling_then_shaping():
    scaling = "grpo.reward_scaling={enabled:true,target_min:-1}"
    shaping = "grpo.reward_shaping={enabled:true,max_response_length:10,overlong_buffer_length:4}"
    config = tiny(scaling, shaping, "policy.generation.max_new_tokens=10").grpo
    cases = [(0.25, 6), (7, 6), (1, 8), (1, 14)]
    assert [shaped_reward(trajectory(*case), config) for case in cases] == [-0.5, 1, 0.5, -1]
    config = tiny("grpo.reward_shaping={enabled:true,stop_properly_penalty_coef:0.25}").grpo
    assert [shaped_reward(trajectory(2, 40, reason), config) for reason in ("stop", "length")] == [2, 0.5]
