"""What rewards say of a policy. A response without a reward counts as the worst, so that failures raise no score."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from nemo_rl.config.schema.env import NOISE
from nemo_rl.records.trajectory import Trajectory
from nemo_rl.rollout.rollouts import Group, by_environment

CORRECT = "correct"  # the named reward that says whether a response solved its prompt


def worst(rewards: Iterable[float | None]) -> float:
    """What a missing reward counts as: 0, or the lowest of the others if that is less."""
    return min([0.0, *(reward for reward in rewards if reward is not None)])


def mean_reward(rewards: Sequence[float | None]) -> float:
    missing = worst(rewards)
    return fmean(missing if reward is None else reward for reward in rewards)


def named_rewards(groups: Sequence[Group]) -> dict[str, float]:
    return {name: fmean(v for own in values for v in own) for name, values in reward_values(groups).items()}


def reward_values(groups: Sequence[Group]) -> dict[str, list[list[float]]]:
    """For each name, a list of values for each group. It is empty if the group's environment lacks the name.

    A response without the name has 0, except that it is left out where the reward does not apply to it.
    """
    names = defaultdict[str, set[str]](set)  # by environment
    for group in groups:
        names[group.prompt.example.env_name].update(*(t.components for t in group.trajectories))
    values = {}
    for name in sorted(set[str]().union(*names.values())):
        found = [_values(name, group) if name in names[group.prompt.example.env_name] else [] for group in groups]
        missing = worst(value for own in found for value in own)
        values[name] = [[missing if value is None else value for value in own] for own in found]
    return values


def _values(name: str, group: Group) -> list[float | None]:
    owners = {"", name.partition("/")[0]}  # `env.<name>.reward` has the empty name
    values: list[float | None] = []
    for t in group.trajectories:
        if name in t.components:
            values.append(t.components[name])
        elif owners.isdisjoint(t.optional_rewards):
            values.append(0 if t.reward is not None and owners.isdisjoint(t.failed_rewards) else None)
    return values


def solved(groups: Sequence[Group]) -> list[list[bool]] | None:
    """Whether each response of each group solved its prompt. None if the rewards of some environment do not say."""
    verdicts: dict[Trajectory, bool] = {}
    for of_environment in by_environment(groups).values():
        scored = [t for group in of_environment for t in group.trajectories if t.reward is not None]
        if (found := _verdicts(scored)) is None:
            return None
        verdicts.update(zip(scored, found, strict=True))
    return [[verdicts.get(t, False) for t in group.trajectories] for group in groups]


def _verdicts(scored: list[Trajectory]) -> list[bool] | None:
    if any(t.solved is not None for t in scored):
        return [bool(t.solved) for t in scored]
    names = {name for t in scored for name in t.components} - {NOISE}
    if candidates := [name for name in names if name.rpartition("/")[2].lower() == CORRECT]:
        verdict = max(candidates, key=lambda name: ("/" not in name, name))  # lower case wins
        values = [t.components.get(verdict, 0) for t in scored]
        is_right_or_wrong = len({value for value in values if value > 0}) <= 1  # it may have any weight
    else:
        values = [round(_plain_reward(t), 9) for t in scored]
        is_plain = not names or all(t.sole_reward is not None for t in scored)
        is_right_or_wrong = is_plain and set(values) <= {-1, 0, 1}
    return [value > 0 for value in values] if is_right_or_wrong else None


def _plain_reward(t: Trajectory) -> float:
    return (t.reward or 0) - t.components.get(NOISE, 0) if t.sole_reward is None else t.sole_reward
