"""GAE against its definition as a weighted mean of n-step returns."""

from dataclasses import replace

import numpy as np
import pytest

from nemo_rl.algorithms.advantages import to_samples
from nemo_rl.algorithms.gae import estimate, estimate_by_branch, explained_variance, normalised
from nemo_rl.config import load_config
from nemo_rl.config.schema.ppo import GaeConfig
from nemo_rl.records.trajectory import Branch, masks_by_branch
from tests.support.groups import group, trajectory

PPO = "ppo-glm5.2-tiny-1n0g-megatron"


def lambda_returns(rewards, values, gamma, share):
    def n_step(start, stop):
        later = gamma ** (stop - start) * values[stop] if stop < len(values) else 0
        return sum(gamma ** (index - start) * rewards[index] for index in range(start, stop)) + later

    end = len(rewards)
    return np.array(
        [
            sum((1 - share) * share ** (stop - start - 1) * n_step(start, stop) for stop in range(start + 1, end))
            + share ** (end - start - 1) * n_step(start, end)
            for start in range(end)
        ]
    )


@pytest.mark.parametrize("over", ["token", "turn"])
@pytest.mark.parametrize("seed", range(12))
def test_advantages_and_returns_are_the_lambda_returns(seed, over):
    rng = np.random.default_rng(seed)
    turns = rng.integers(1, 8, rng.integers(1, 6))
    mask = np.concatenate([[True] * length + [False] * rng.integers(1, 4) for length in turns])
    rewards, values = rng.normal(size=(2, turns.sum()))
    gamma, common, of_value, of_policy = rng.choice([0, 0.3, 0.9, 0.95, 1], 4).tolist()
    steps = turns if over == "turn" else np.ones(turns.sum(), int)
    keys = [
        {},
        {"gae_lambda_value": of_value, "gae_lambda_policy": of_policy},
        {"gae_lambda_value": of_value, "length_adaptive_alpha": 0.4},
    ][seed % 3]
    adaptive = max(0, 1 - 1 / (0.4 * len(steps)))
    of_value, of_policy = [(common, common), (of_value, of_policy), (of_value, adaptive)][seed % 3]

    found = estimate(rewards, values, mask, GaeConfig(gae_over=over, gae_gamma=gamma, gae_lambda=common, **keys))

    earned = [part.sum() for part in np.split(rewards, steps.cumsum()[:-1])]
    before = values[steps.cumsum() - steps]
    assert found.returns == pytest.approx(lambda_returns(earned, before, gamma, of_value).repeat(steps))
    assert found.advantages == pytest.approx((lambda_returns(earned, before, gamma, of_policy) - before).repeat(steps))


def test_advantages_are_normalised_over_the_tokens_of_all_responses():
    short, long = normalised([np.array([4.0]), np.array([0.0, 0, 0])])
    assert [*short, *long] == pytest.approx([1.5, -0.5, -0.5, -0.5])
    assert normalised([np.ones(3)])[0].tolist() == [0, 0, 0]
    assert normalised([np.ones(1)])[0].tolist() == [1]


def test_explained_variance():
    returns = np.array([0.0, 1, 2])
    assert [explained_variance(own, returns) for own in (returns, np.ones(3), returns / 2)] == [1, 0, 0.75]
    assert explained_variance(returns, np.ones(3)) == 0


def test_each_turns_reward_is_on_its_last_token_and_they_add_up_to_the_scaled_reward():
    mask = np.array([1, 1, 0, 0, 1, 0, 1, 1], bool)
    messages = [
        {"role": "assistant", "reward": 0.25},
        {"role": "tool"},
        {"role": "assistant", "reward": 0},
        {"role": "user"},
        {"role": "assistant", "reward": 0.5},
    ]
    episode = replace(trajectory(0.75, 5), response=np.ones(8, np.int32), loss_mask=mask, messages=messages)
    config = load_config(PPO, ["ppo.reward_scaling={enabled:true,target_min:-1}"]).online
    several, one, failed = to_samples([group(episode), group(1.0), group(None)], config)
    assert several.sample.columns["reward"].tolist() == [0, 0.5, 0, 0, 0]
    assert one.sample.columns["reward"].tolist() == [0, 0, 1]
    assert failed.sample is None


def test_each_branch_ends_with_the_reward_and_starts_a_turn():
    one = trajectory(1.0)
    arrays = {"response": np.arange(7), "loss_mask": np.arange(7) != 4, "logprobs": np.zeros(6)}
    tree = replace(one, **arrays, branches=(Branch(len(one.prompt) + 2, len(one.prompt) - 1),))
    (scored,) = to_samples([replace(group(1.0), trajectories=[tree])], load_config(PPO).online)
    sample, config = scored.sample, GaeConfig(gae_over="turn", gae_gamma=0.5, gae_lambda=1)
    result = estimate_by_branch(sample.columns["reward"], np.arange(6.0), masks_by_branch(sample), config)
    assert result.returns.tolist() == [1, 1, 0.5, 0.5, 1, 1]
