"""A recipe's runs, with their judgements and regressions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, groupby

from nemo_rl.suites.dashboard.commits import commit_order, commit_ranks
from nemo_rl.suites.dashboard.judgements import Judgement, judge
from nemo_rl.suites.dashboard.regressions import Regression, find_regressions
from nemo_rl.suites.dashboard.sources import Summary

_REFERENCE_RUNS = 10


@dataclass(frozen=True)
class RecipeHistory:
    name: str
    runs: Sequence[Summary]  # oldest first
    order: list[int]  # the runs' indices, in commit order
    keys: list[str]  # each run's column: its night, and a number from the second run of a night on
    judgements: list[Judgement]
    regressions: list[Regression]

    @property
    def open_regressions(self) -> list[Regression]:
        return [regression for regression in self.regressions if regression.ending == "open"]

    def state(self, index: int) -> str:
        status = self.runs[index].run.status
        return "outside" if self.judgements[index].worse and status != "failed" else status

    def reruns_of_older_commits(self) -> list[int]:
        """Runs that came after a run of a later commit."""
        firsts = accumulate(reversed(self.order), min)
        return sorted(index for index, first in zip(reversed(self.order), firsts, strict=True) if first < index)

    def reference(self, index: int) -> list[int]:
        """The healthy runs whose curves are drawn behind this one's. A new config is shown against the one before."""
        healthy = [i for i in self.order[: self.order.index(index)] if self.state(i) in ("passed", "unchecked")]
        for like in (index, *healthy[-1:]):
            config = self.runs[like].run.config_hash
            if alike := [earlier for earlier in healthy if self.runs[earlier].run.config_hash == config]:
                return alike[-_REFERENCE_RUNS:]
        return []


def judge_recipes(runs: Mapping[str, Sequence[Summary]]) -> list[RecipeHistory]:
    ranks = commit_ranks(chain.from_iterable(runs.values()))
    return [_recipe(name, summaries, commit_order(summaries, ranks)) for name, summaries in runs.items()]


def _recipe(name: str, runs: Sequence[Summary], order: list[int]) -> RecipeHistory:
    nights = groupby(str(summary.run.day) for summary in runs)
    keys = [day if number == 1 else f"{day}.{number}" for _, days in nights for number, day in enumerate(days, 1)]
    judged = dict(zip(order, judge(runs[index] for index in order), strict=True))
    judgements = [judged[index] for index in range(len(runs))]
    return RecipeHistory(name, runs, order, keys, judgements, find_regressions(judgements, order))
