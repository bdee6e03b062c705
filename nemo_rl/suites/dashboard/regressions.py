"""Regressions: a fault stays open until its commit, or a later one, is seen without it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from nemo_rl.suites.dashboard.commits import contains, supersedes
from nemo_rl.suites.dashboard.judgements import Ending, Fault, Judgement


@dataclass
class Regression:
    """Faults that share their runs, from the last good one on. Runs are named by their index."""

    faults: list[Fault]
    last_good: int | None
    bad: list[int] = field(default_factory=list)  # in commit order
    ending: Ending | Literal["open"] = "open"
    ended_by: int | None = None


def find_regressions(judgements: Sequence[Judgement], order: Sequence[int]) -> list[Regression]:
    """`order` is the commit order of the runs."""
    faults = {index: judgements[index].faults() for index in order}
    merged: dict[object, Regression] = {}
    for fault in dict.fromkeys(fault for found in faults.values() for fault in found):
        tracker = _FaultTracker(fault, judgements)
        for index in order:
            if fault in faults[index]:
                tracker.seen_with(index)
                if fault.kind == "signal" and judgements[index].summary.is_accepted:
                    tracker.seen_without(index, "accepted")
            elif ending := judgements[index].ending(fault):
                tracker.seen_without(index, ending)
        for new in tracker.regressions:
            if (first := merged.setdefault((new.last_good, *new.bad, new.ending, new.ended_by), new)) is not new:
                first.faults += new.faults
    return sorted(merged.values(), key=lambda regression: order.index(regression.bad[0]))


class _FaultTracker:
    """Builds the regressions of one fault. It must be told of the runs in commit order."""

    def __init__(self, fault: Fault, judgements: Sequence[Judgement]) -> None:
        self.regressions: list[Regression] = []
        self._fault = fault
        self._runs = [judgement.summary for judgement in judgements]
        self._good: list[int] = []
        self._bad: dict[int, Regression] = {}
        self._cleared_by: dict[int, int] = {}

    def seen_with(self, index: int) -> None:
        def has(earlier: int | None) -> bool:
            return earlier is not None and contains(self._runs[index], self._runs[earlier])

        inherited = (r for bad, r in reversed(self._bad.items()) if has(bad) and not has(self._cleared_by.get(bad)))
        if not (regression := next(inherited, None)):
            regression = Regression([self._fault], next(filter(has, reversed(self._good)), None))
            self.regressions.append(regression)
        regression.bad.append(index)
        regression.ending, regression.ended_by = "open", None
        self._bad[index] = regression

    def seen_without(self, index: int, ending: Ending) -> None:
        self._good.append(index)
        for regression in (r for r in self.regressions if r.ending == "open"):
            for bad in regression.bad:
                if supersedes(self._runs[index], self._runs[bad]):
                    self._cleared_by.setdefault(bad, index)
            if all(bad in self._cleared_by for bad in regression.bad):
                regression.ending, regression.ended_by = ending, index
