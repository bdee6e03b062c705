"""A response's rewards become one reward to train on, the numbers to log, and whether it is solved."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nemo_rl.config.schema.env import NOISE, EnvConfig
from nemo_rl.environments.errors import CallFailed
from nemo_rl.environments.rewards import EndedEpisode, Reward
from nemo_rl.environments.values import RewardValue
from nemo_rl.errors import RunError

NONE_APPLIES = "every reward with a weight returned None"


@dataclass(slots=True)
class Score:
    """`Trajectory` describes the fields that it shares."""

    reward: float | None = None
    components: dict[str, float] = field(default_factory=dict)
    extras: dict[str, str] = field(default_factory=dict)
    failures: dict[str, CallFailed] = field(default_factory=dict)  # by name, which is empty for `reward` and `step`
    solved: bool | None = None
    sole_reward: float | None = None
    optional_rewards: tuple[str, ...] = ()

    @property
    def error(self) -> str | None:
        if self.failures:
            return "; ".join(f"{name}: {failure}" if name else str(failure) for name, failure in self.failures.items())
        return NONE_APPLIES if self.reward is None else None

    def fields(self) -> dict[str, Any]:
        """As a `Trajectory` has them."""
        return {
            "reward": self.reward,
            "components": self.components,
            "error": self.error,
            "extras": self.extras,
            "solved": self.solved,
            "sole_reward": self.sole_reward,
            "optional_rewards": self.optional_rewards,
            "failed_rewards": tuple(self.failures),
        }


def combine(
    config: EnvConfig, rewards: Sequence[Reward], outcomes: Sequence[RewardValue | CallFailed], response: EndedEpisode
) -> Score:
    """If a reward with a weight failed, the score has no `reward`, and still has the others' components."""
    turn_rewards = response.turn_rewards
    score = Score(components={name: value for name, value in turn_rewards.items() if name})
    total = float(sum(turn_rewards.values()))
    weighted: list[RewardValue] = []
    is_lost = False
    applies = has_turn_rewards = bool(config.step or (config.has_agent and turn_rewards)) or any(turn_rewards.values())
    for reward, outcome in zip(rewards, outcomes, strict=True):
        weight = reward.config.weight
        if isinstance(outcome, CallFailed):
            score.failures[reward.name] = outcome
            is_lost |= weight != 0
            continue
        _log(score, reward, outcome)
        if weight:
            weighted.append(outcome)
        if weight and outcome.number is not None:
            total += weight * outcome.number
            applies = True

    if is_lost or (weighted and not applies):
        return score
    score.reward = total
    if len(weighted) == 1 and not (weighted[0].parts or has_turn_rewards):
        score.sole_reward = weighted[0].number
    if config.solved_by or config.solved_threshold is not None:
        decisive = score.components.get(config.solved_by) if config.solved_by else score.reward
        score.solved = decisive is not None and _is_enough(decisive, config.solved_threshold)
    if config.reward_noise:
        score.components[NOISE] = config.reward_noise * (zlib.crc32(response.attempt.response.encode()) / 2**31 - 1)
        score.reward += score.components[NOISE]
    return score


def _log(score: Score, reward: Reward, value: RewardValue) -> None:
    prefix = f"{reward.name}/" if reward.name else ""
    if reward.name in score.components:
        raise RunError(f"A reply's reward is called {reward.name}, like an entry of rewards.\n  Rename one of the two.")
    if reward.name and value.number is not None:
        score.components[reward.name] = value.number
    for name, part in value.parts.items():
        score.components[prefix + name] = score.components.get(prefix + name, 0) + part
    for name, logged in value.logged.items():
        if isinstance(logged, str):
            score.extras[prefix + name] = logged
        else:
            score.components[prefix + name] = logged
    if reward.signature in ("trl", "verl"):
        score.optional_rewards += (reward.name,)


def _is_enough(value: float, threshold: float | None) -> bool:
    return value > 0 if threshold is None else round(value - threshold, 9) >= 0  # 0.1 + 0.7 should reach 0.8
