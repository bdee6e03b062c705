"""Accuracy and pass_k count solved prompts, and nothing that goes missing raises a score."""

import math
import random
from types import SimpleNamespace

import pytest

from nemo_rl.algorithms.metrics import StepMetrics
from nemo_rl.config.schema.checkpointing import CheckpointingConfig
from nemo_rl.rollout.scores import named_rewards
from nemo_rl.rollout.validation import validation_metrics
from tests.support.groups import example
from tests.support.groups import group_of as group
from tests.support.recipes import tiny

WRONG, RIGHT = {"format": 0.1, "correct": 0}, {"format": 0.1, "correct": 0.9}
NO_SCORES = ("verifier_failures", "all_equal_rate", "_low", "_high")


@pytest.mark.parametrize(
    ("groups", "accuracy", "pass_k", "reward"),
    [
        ([group(WRONG, WRONG)], 0, 0, 0.1),
        ([group({"format": 0.1, "Correct": 0.9}, {"format": 0.1, "Correct": 0})], 0.5, 1, 0.55),
        ([group(WRONG, RIGHT), group(WRONG, {"format": 0.1})], 0.25, 0.5, 0.325),
        ([group(1, None), group(None, None)], 0.25, 0.5, 0.25),
        ([group(1, -1, None, -1)], 0.25, 1, -0.5),
        ([group(RIGHT), group(0, env="math")], 0.5, 0.5, 0.5),
        ([group({"noise": 0.02}, {"noise": -0.02})], 0, 0, 0),
        ([group(0.1, 0.1)], None, None, 0.1),
        ([group({"format": 1, "right": 0})], None, None, 1),
        ([group({"format": 1})], None, None, 1),
        ([group({"correct": 0.2}, {"correct": 1})], None, None, 0.6),
        ([group(1), group(0.7, env="essays")], None, None, 0.85),
    ],
)
def test_they_count_solved_prompts_or_are_left_out(groups, accuracy, pass_k, reward):
    metrics = validation_metrics(groups)
    assert (metrics.get("accuracy"), metrics.get("pass_k"), metrics["reward"]) == (
        accuracy,
        pass_k,
        pytest.approx(reward),
    )


def test_no_failed_reward_or_overlong_prompt_raises_a_score():
    rng, report = random.Random(0), SimpleNamespace(_config=tiny().grpo)

    def scores(rewards, overlong=0):
        groups = [group(*own) for own in rewards]
        metrics = validation_metrics(groups, [example()] * overlong) | {
            "train": StepMetrics._mean_reward(report, groups)
        }
        return metrics | named_rewards(groups)

    for _ in range(200):
        kinds = rng.choice([[0, 1], [WRONG, RIGHT]])
        rewards = [rng.choices(kinds, k=3) for _ in range(4)]
        whole = scores(rewards)
        failed = scores([[None if rng.random() < 0.3 else reward for reward in own] for own in rewards])
        assert all(failed[name] <= whole[name] + 1e-12 for name in failed if not name.endswith(NO_SCORES))
        shorter = scores(rewards[1:], overlong=1)
        assert all(shorter[name] <= whole[name] + 1e-12 for name in ("accuracy", "pass@2", "pass_k", "reward"))
        assert whole["pass_k"] == sum(kinds[1] in own for own in rewards) / 4


def test_a_named_reward_is_a_mean_over_all_episodes_of_its_environment():
    groups = [group({"won": 1}, {}, None, env="game"), group({}, env="game"), group(1, env="math")]
    assert named_rewards(groups) == {"won": 0.25}


def test_checkpoints_are_ranked_by_accuracy_and_without_one_by_reward():
    by_default, by_reward = CheckpointingConfig(), CheckpointingConfig(metric_name="val:reward")
    both = {"validation/accuracy": 0.0, "validation/reward": 0.1}
    assert (by_default.score(both), by_reward.score(both)) == (0, 0.1) and math.isnan(
        by_default.score({"train/reward": 1})
    )
    assert by_default.score({"validation/reward": 0.7}) == by_reward.score({"validation/accuracy": 0.7}) == 0.7
