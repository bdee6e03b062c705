"""What one run shows: the faults that it has, those that it is free of, and those about which it says nothing."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nemo_rl.suites.dashboard.bands import Band, Baseline
from nemo_rl.suites.dashboard.signals import SIGNALS
from nemo_rl.suites.dashboard.sources import Summary
from nemo_rl.tracking.history import NEVER_STARTED

Ending = Literal["recovered", "removed", "accepted"]


class Fault(NamedTuple):
    # "script" is a failure that is neither a check's nor a NaN, such as an exit status after the checks.
    kind: Literal["unstarted", "unfinished", "check", "nan", "script", "signal"]
    name: str = ""  # the check, the signal, or the cause of a crash
    times: int = 1  # a slowdown on top of another is the second


@dataclass
class Judgement:
    summary: Summary
    bands: dict[str, Band] = field(default_factory=dict)
    worse: dict[str, int] = field(default_factory=dict)  # how many times each signal has got worse
    reconfigured_from: Summary | None = None  # the run before, if its config hash was another

    def faults(self) -> list[Fault]:
        run = self.summary.run
        if run.status == "unfinished":
            never_started = run.error.startswith(NEVER_STARTED)
            return [Fault("unstarted") if never_started else Fault("unfinished", _cause(run.error))]
        found = [Fault("check", check.expression) for check in run.checks if not check.passed]
        if run.status == "failed" and (self.summary.first_nan or not found):
            found.append(Fault("nan" if self.summary.first_nan else "script"))
        for name, times in self.worse.items():
            found += [Fault("signal", name, count + 1) for count in range(times)]
        return list(dict.fromkeys(found))

    def ending(self, fault: Fault) -> Ending | None:
        """How this run ends a fault that it does not have, or None if the run could not have shown the fault."""
        run = self.summary.run
        if fault.kind == "unstarted":
            return "recovered"
        if not run.is_whole:
            return None
        match fault.kind:
            case "check" if all(check.expression != fault.name for check in run.checks):
                # A script stops at its first failure, and a log folder has no checks to lack.
                return "removed" if run.suite and run.status != "failed" else None
            case "script" if run.status == "failed":
                return None
            case "signal" if fault.name not in self.summary.levels:
                return None
        return "recovered"


def _cause(error: str) -> str:
    """The last line without an indent, less the numbers and paths that differ from night to night."""
    lines = re.findall(r"^\S.*", error, re.MULTILINE) or [""]
    return " ".join(word for word in lines[-1].split() if not re.search(r"[\d/]", word))


def judge(runs: Iterable[Summary]) -> list[Judgement]:
    """Judges a recipe's runs, given in commit order. Bands outlast a change of config, which can do harm too."""
    baselines = {signal: Baseline(signal) for signal in SIGNALS}
    judgements = []
    configured: Summary | None = None
    for summary in runs:
        judgements.append(judgement := Judgement(summary))
        if summary.run.config_hash:
            if configured and configured.run.config_hash != summary.run.config_hash:
                judgement.reconfigured_from = configured
            configured = summary
        for signal, baseline in baselines.items():
            if signal.name not in summary.levels or not summary.run.is_whole:
                continue  # the level of half a run says nothing
            level = summary.levels[signal.name]
            if band := baseline.band():
                judgement.bands[signal.name] = band
            if times := baseline.times_worse(level, band):
                judgement.worse[signal.name] = times
            if times and summary.is_accepted:
                baseline.move_to(level)
            elif summary.run.status != "failed" or (signal.is_cost and not band):
                baseline.add(level, band)
    return judgements
