"""Going through a recipe's runs in order, to find where each trouble began and ended."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from nemo_rl.dashboard.bands import Band, Baseline, side_of
from nemo_rl.dashboard.signals import SIGNALS
from nemo_rl.dashboard.sources import Summary

VERDICT = "verdict"  # the cause that is no signal: a failed check, or a run that did not finish
Ending = Literal["open", "recovered", "reconfigured", "settled"]


@dataclass
class Judgement:
    bands: dict[str, Band] = field(default_factory=dict)
    worse: list[str] = field(default_factory=list)  # signals
    reconfigured_from: int | None = None  # the run before, if its config hash was another


@dataclass
class Regression:
    """Runs are named by their index."""

    first_bad: int
    last_bad: int
    last_good: int | None
    causes: list[str]
    ending: Ending = "open"


def is_bad(summary: Summary) -> bool:
    return summary.run.status in ("failed", "unfinished")


def judge(runs: Sequence[Summary]) -> tuple[list[Judgement], list[Regression]]:
    """Each cause is followed on its own, so that an old slowdown does not take the blame for tonight's crash."""
    baselines: dict[tuple[str, str], Baseline] = {}
    judgements, trail = [], _Trail()
    configured: int | None = None
    for index, summary in enumerate(runs):
        judgement, config = Judgement(), summary.run.config_hash
        judgements.append(judgement)
        trail.note(VERDICT, index, is_bad(summary))
        if config and configured is not None and config != runs[configured].run.config_hash:
            judgement.reconfigured_from = configured
            for signal in SIGNALS:
                trail.end(signal.name, "reconfigured")
        configured = index if config else configured
        for signal in SIGNALS:
            if signal.name not in summary.levels or summary.run.status == "unfinished":
                continue  # the level of half a run says nothing
            level = summary.levels[signal.name]
            baseline = baselines.setdefault((config, signal.name), Baseline(signal))
            if band := baseline.band():
                judgement.bands[signal.name] = band
            if is_worse := side_of(signal, level, band) < 0:
                judgement.worse.append(signal.name)
            trail.note(signal.name, index, is_worse)
            if not is_bad(summary) and baseline.add(level, band):
                trail.end(signal.name, "settled")
    return judgements, trail.merged()


class _Trail:
    def __init__(self) -> None:
        self._all: list[Regression] = []
        self._open: dict[str, Regression] = {}
        self._last_good: dict[str, int] = {}

    def note(self, cause: str, index: int, is_bad: bool) -> None:
        if not is_bad:
            self.end(cause, "recovered")
            self._last_good[cause] = index
        elif cause in self._open:
            self._open[cause].last_bad = index
        else:
            self._open[cause] = Regression(index, index, self._last_good.get(cause), [cause])
            self._all.append(self._open[cause])

    def end(self, cause: str, ending: Ending) -> None:
        if regression := self._open.pop(cause, None):
            regression.ending = ending
            if ending == "settled":
                self._last_good[cause] = regression.last_bad

    def merged(self) -> list[Regression]:
        """Causes that began in one run are one regression, which lasts as long as any of them."""
        by_start: dict[int, Regression] = {}
        for own in self._all:
            first = by_start.setdefault(own.first_bad, own)
            if first is not own:
                first.causes += own.causes
                if (own.ending == "open", own.last_bad) > (first.ending == "open", first.last_bad):
                    first.ending = own.ending
                first.last_bad = max(first.last_bad, own.last_bad)
        return list(by_start.values())
