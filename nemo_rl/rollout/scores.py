"""What rewards say of a policy. A response without a reward counts as the worst, so that failures raise no score."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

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
    """Means over the environments that use a name. There, an episode without it counts as 0."""
    values = defaultdict[str, list[float | None]](list)
    for of_environment in by_environment(groups).values():
        episodes = [t for group in of_environment for t in group.trajectories]
        for name in {name for t in episodes for name in t.components}:
            values[name] += [None if t.reward is None else t.components.get(name, 0) for t in episodes]
    return {name: mean_reward(values[name]) for name in sorted(values)}


def solved(groups: Sequence[Group]) -> list[list[bool]] | None:
    """Whether each response of each group solved its prompt. None if the rewards of some environment do not say."""
    verdicts: dict[Trajectory, bool] = {}
    for of_environment in by_environment(groups).values():
        scored = [t for group in of_environment for t in group.trajectories if t.reward is not None]
        names = {name for t in scored for name in t.components} - {"noise"}
        if verdict := max((name for name in names if name.lower() == CORRECT), default=None):  # lower case wins
            values = [t.components.get(verdict, 0) for t in scored]
            is_right_or_wrong = len({value for value in values if value > 0}) <= 1  # it may have any weight
        else:
            values = [round((t.reward or 0) - t.components.get("noise", 0), 9) for t in scored]
            is_right_or_wrong = not names and set(values) <= {-1, 0, 1}
        if not is_right_or_wrong:
            return None
        verdicts |= {t: value > 0 for t, value in zip(scored, values, strict=True)}
    return [[verdicts.get(t, False) for t in group.trajectories] for group in groups]
