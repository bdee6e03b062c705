"""A failure of the user's code is counted and shown, never a silent 0."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from textwrap import indent

from nemo_rl.environments.environment import Environment
from nemo_rl.environments.errors import CallFailed
from nemo_rl.environments.score import NONE_APPLIES, Score
from nemo_rl.errors import RunError, closest, did_you_mean
from nemo_rl.tracking.terminal import printable

logger = logging.getLogger(__name__)
_FAIR_SAMPLE = 64  # in a mix, one failure among a rare environment's few episodes says little of its rate


@dataclass
class Failures:
    """The failures of one environment in a batch of episodes."""

    environment: Environment
    episodes: int
    whole_batch: int  # with the other environments' episodes
    _lost: int = 0  # responses that a failure has left without a reward
    _counts: Counter[str] = field(default_factory=Counter)  # by reward
    _first: dict[str, str] = field(default_factory=dict)
    _unscored: list[str] = field(default_factory=list)  # the rows of responses that no reward applies to
    _names: set[str] = field(default_factory=set)

    def note(self, score: Score, place: str) -> None:
        """Takes every response's score, and raises when too many have failed."""
        self._names.update(score.components)
        if score.error is None:
            return
        for name, error in score.failures.items():
            self._count(name, error, printable(place))
        if costly := [name for name in score.failures if not self._is_only_logged(name)]:
            self._lost += 1
            self._stop_if_too_many(score.failures[costly[0]])
        elif score.reward is None:
            self._unscored.append(place)

    def warn(self) -> None:
        environment, solved_by = self.environment, self.environment.config.solved_by
        for name in self._counts:
            if self._is_only_logged(name):
                logger.warning("%s\n  Its weight is 0, so they are still trained on.", self._summary(name))
            else:
                logger.warning("%s\n  They count as unsolved, and are not trained on.", self._summary(name))
        if self._unscored:
            message = (
                "In env.%s, %s for %d of %d responses, first on %s.\n  They count as unsolved, and are not trained on."
            )
            logger.warning(
                message, environment.name, NONE_APPLIES, len(self._unscored), self.episodes, self._unscored[0]
            )
        if solved_by and solved_by not in self._names and solved_by not in environment.shown:
            names = ", ".join(sorted(self._names)) or "none"
            hint = did_you_mean(closest(solved_by, self._names), f"Their names are: {names}.")
            message = "env.%s.solved_by: no response of this batch has a reward called %s, so none is solved.\n  %s"
            logger.warning(message, environment.name, solved_by, hint)
        environment.shown.add(solved_by or "")

    def _count(self, name: str, error: CallFailed, place: str) -> None:
        self._counts[name] += 1
        self._first.setdefault(name, f"on {place} with: {error}")
        if (kind := f"{name}: {error.kind or error.summary}") not in self.environment.shown:
            self.environment.shown.add(kind)
            logger.warning(
                "%s failed on %s:\n%s", self._who(name), place, indent(error.traceback or error.summary, "  ")
            )

    def _stop_if_too_many(self, error: CallFailed) -> None:
        allowed = self.environment.config.max_failure_rate * max(self.episodes, min(self.whole_batch, _FAIR_SAMPLE))
        if self._lost > allowed or self._lost == self.episodes:
            summaries = [self._summary(name) for name in self._counts if not self._is_only_logged(name)]
            limits = "timeout_s, retries" if error.retry_after is None else "max_wait_s"
            remedy = f"  Mend that, or raise env.{self.environment.name}.{limits} or max_failure_rate."
            early = "  The run stopped at that count, and more may have failed."
            raise RunError("\n".join([*summaries, remedy, *[early] * (self._lost < self.episodes)]))

    def _is_only_logged(self, name: str) -> bool:
        return any(reward.name == name and not reward.config.weight for reward in self.environment.rewards)

    def _summary(self, name: str) -> str:
        return (
            f"{self._who(name)} failed on {self._counts[name]} of {self.episodes} responses, first {self._first[name]}"
        )

    def _who(self, name: str) -> str:
        return f"{culprit(self.environment, name)} of env.{self.environment.name}"


def culprit(environment: Environment, name: str) -> str:
    """What has failed, given its name in `Score.failures`."""
    config = environment.config
    if name:
        return f"The reward {name}"
    if config.has_agent:
        return "The agent or the reward" if "reward" in config.reward_entries() else "The agent"
    if config.step or not config.tools:
        return "The step" if config.step else "The reward"
    return "A tool" if config.rewards else "A tool or the reward"
