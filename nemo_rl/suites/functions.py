"""The functions that a check may call, and the `data` that it reads."""

import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from nemo_rl.errors import closest
from nemo_rl.suites.metrics import Metrics


class NoValue(Exception):
    """The run lacks what a check asks for, which fails the check."""


@dataclass(frozen=True)
class Metric:
    name: str
    values: dict[int, float]

    def __len__(self) -> int:
        return len(self.values)

    def __contains__(self, step: str | int) -> bool:
        return str(step) in map(str, self.values)

    def __getitem__(self, step: str | int) -> float:
        if step not in self:
            raise NoValue(f"{self.name} has no step {step}; its last is {max(self.values)}")
        return self.at([int(step)])[0]

    def at(self, steps: Iterable[int]) -> list[float]:
        """Every value passes through here, so no `not`, `!=`, `min` or median can hide a NaN."""
        chosen = {step: self.values[step] for step in sorted(steps)}
        for step, value in chosen.items():
            if not math.isfinite(value):
                raise NoValue(f"{self.name} is NaN or infinite at step {step}")
        return list(chosen.values())

    def within(self, start: int, end: int) -> list[float]:
        after_last = max(self.values) + 1
        start, end = start + after_last * (start < 0), end + after_last * (end <= 0)
        values = self.at(step for step in self.values if start <= step < end)
        if not values:
            raise NoValue(f"{self.name} has no step from {start} to before {end}")
        return values


@dataclass(frozen=True)
class Data:
    metrics: Metrics

    def __contains__(self, name: str) -> bool:
        return name in self.metrics

    def __getitem__(self, name: str) -> Metric:
        if not self.metrics.get(name):
            nearest = closest(str(name), [known for known in self.metrics if known != name])
            raise NoValue(f"the run has no metric {name}" + (f"; the nearest is {nearest[0]}" if nearest else ""))
        return Metric(name, self.metrics[name])


def _metric(value: Any) -> Metric:
    if not isinstance(value, Metric):
        raise TypeError('a whole metric is needed, such as data["train/loss"]')
    return value


def mean(value: Metric, range_start: int = 1, range_end: int = 0, ignore_top_p: float = 0) -> float:
    if not 0 <= ignore_top_p <= 1:
        raise TypeError("ignore_top_p is a share, from 0 to 1")
    values = sorted(_metric(value).within(range_start, range_end))
    return statistics.fmean(values[: max(1, int(len(values) * (1 - ignore_top_p)))])


def median(value: Metric, range_start: int = 1, range_end: int = 0) -> float:
    return statistics.median(_metric(value).within(range_start, range_end))


def ratio_above(value: Metric, threshold: float) -> float:
    return statistics.fmean(v >= threshold for v in _metric(value).at(value.values))


def _extreme(choose: Callable[[Iterable[float]], float]) -> Callable[..., float]:
    """`min` or `max`, of a metric at all its steps or of several numbers."""
    return lambda value, *others: choose([value, *others] if others else _metric(value).at(value.values))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "mean": mean,
    "median": median,
    "ratio_above": ratio_above,
    "min": _extreme(min),
    "max": _extreme(max),
    "abs": abs,
    "len": len,
}
