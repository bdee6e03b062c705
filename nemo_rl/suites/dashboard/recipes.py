"""A recipe's runs, with what was found in them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from nemo_rl.suites.dashboard.commits import commit_order, commit_ranks
from nemo_rl.suites.dashboard.judgements import Judgement, judge
from nemo_rl.suites.dashboard.regressions import Regression, find_regressions
from nemo_rl.suites.dashboard.sources import Summary

_REFERENCE_RUNS = 10


@dataclass(frozen=True)
class RecipeHistory:
    name: str
    runs: Sequence[Summary]  # oldest first
    order: list[int]  # of their commits
    keys: list[str]  # of each run's column: its night, and a number from the second run of a night on
    judgements: list[Judgement]
    regressions: list[Regression]

    @property
    def open_regressions(self) -> list[Regression]:
        return [own for own in self.regressions if own.ending == "open"]

    def state(self, index: int) -> str:
        status = self.runs[index].run.status
        return "outside" if self.judgements[index].worse and status != "failed" else status

    def reruns_of_older_commits(self) -> list[int]:
        """Runs that came after a run of a later commit."""
        firsts = accumulate(reversed(self.order), min)
        return sorted(index for index, first in zip(reversed(self.order), firsts, strict=True) if first < index)

    def reference(self, index: int) -> list[int]:
        """The healthy runs whose curves are drawn behind this one's. A new config is shown against the one before."""
        healthy = [own for own in self.order[: self.order.index(index)] if self.state(own) in ("passed", "unchecked")]
        for like in (index, *healthy[-1:]):
            config = self.runs[like].run.config_hash
            if alike := [earlier for earlier in healthy if self.runs[earlier].run.config_hash == config]:
                return alike[-_REFERENCE_RUNS:]
        return []


def judge_recipes(runs: Mapping[str, Sequence[Summary]]) -> list[RecipeHistory]:
    ranks = commit_ranks(summary for own in runs.values() for summary in own)
    return [_recipe(name, own, commit_order(own, ranks)) for name, own in runs.items()]


def _recipe(name: str, runs: Sequence[Summary], order: list[int]) -> RecipeHistory:
    keys, repeat = [], 0
    for index, summary in enumerate(runs):
        repeat = repeat + 1 if index and runs[index - 1].run.day == summary.run.day else 1
        keys.append(f"{summary.run.day}" + (f".{repeat}" if repeat > 1 else ""))
    judged = dict(zip(order, judge(runs[index] for index in order), strict=True))
    judgements = [judged[index] for index in range(len(runs))]
    return RecipeHistory(name, runs, order, keys, judgements, find_regressions(judgements, order))
