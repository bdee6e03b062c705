"""A response's rewards become one reward to train on, the numbers to log, and whether it is solved."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from nemo_rl.config.schema.env import NOISE, EnvConfig
from nemo_rl.environments.errors import CallFailed
from nemo_rl.environments.rewards import Response, Reward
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
        causes = [f"{name}: {failure}" if name else str(failure) for name, failure in self.failures.items()]
        return "; ".join(causes) or (NONE_APPLIES if self.reward is None else None)


def combine(
    config: EnvConfig, rewards: Sequence[Reward], outcomes: Sequence[RewardValue | CallFailed], response: Response
) -> Score:
    """If a reward with a weight failed, the score has no `reward`, and still has the others' components."""
    score = Score(components={name: value for name, value in response.turn_rewards.items() if name})
    terms = list(response.turn_rewards.values())
    trained = []
    for reward, outcome in zip(rewards, outcomes, strict=True):
        if isinstance(outcome, CallFailed):
            score.failures[reward.name] = outcome
        else:
            _log(score, reward, outcome)
            if reward.config.weight and outcome.number is not None:
                terms.append(reward.config.weight * outcome.number)
        if reward.config.weight:
            trained.append(outcome)

    values = [outcome for outcome in trained if isinstance(outcome, RewardValue)]
    has_turn_rewards = bool(config.step) or any(response.turn_rewards.values())
    none_applies = values and not has_turn_rewards and all(value.number is None for value in values)
    if len(values) < len(trained) or none_applies:
        return score
    score.reward = float(sum(terms))
    if len(values) == 1 and not (values[0].parts or has_turn_rewards):
        score.sole_reward = values[0].number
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
    if reward.signature != "attempt":
        score.optional_rewards += (reward.name,)


def _is_enough(value: float, threshold: float | None) -> bool:
    return value > 0 if threshold is None else round(value - threshold, 9) >= 0  # 0.1 + 0.7 should reach 0.8
