"""Bands: the range in which a signal's level is expected, from the recipe's earlier healthy runs."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import fmean

from nemo_rl.suites.dashboard.signals import Signal

MIN_RUNS, MAX_RUNS = 3, 30  # runs in a band
BETTER_RUNS = 3  # runs in a row that are better than the band, after which that is the usual level
_Z = 3.6  # 1 healthy level in 6,000 is worse than its band: a suite of 100 recipes has 500 levels a night
_MAX_DEVIATIONS = 8  # a band of 3 to 6 runs would otherwise let a collapse through
_MIN_SCALE = 0.4  # so that a reward near 0 has a tolerance too


@dataclass(frozen=True)
class Band:
    low: float
    usual: float
    high: float


class Baseline:
    """The usual levels of one signal of one recipe."""

    def __init__(self, signal: Signal) -> None:
        self._signal = signal
        self._usual: deque[float] = deque(maxlen=MAX_RUNS)
        self._better: list[float] = []
        self._limits: list[float] = []  # for a cost that has risen: a level above one of these is a further rise

    def band(self) -> Band | None:
        """Student's prediction interval, mean ± t·s·sqrt(1 + 1/n), which is wide while there are few runs."""
        signal = self._signal
        count = len(self._usual)
        if count < MIN_RUNS:
            return None
        centre = fmean(self._usual)
        deviation = math.sqrt(sum((value - centre) ** 2 for value in self._usual) / (count - 1))
        margin = min(_student_quantile(count - 1), _MAX_DEVIATIONS) * deviation * math.sqrt(1 + 1 / count)
        if signal.smallest:
            margin = min(max(margin, math.log1p(signal.tolerance)), 30)
            return Band(math.exp(centre - margin), math.exp(centre), max(math.exp(centre + margin), signal.harmless))
        margin = max(margin, signal.tolerance * max(abs(centre), _MIN_SCALE))
        return Band(centre - margin, centre, centre + margin)

    def times_worse(self, level: float, band: Band | None) -> int:
        """0 unless the level is worse than the band. A cost counts once more for each further rise."""
        if _side_of(self._signal, level, band) >= 0:
            self._limits = []
            return 0
        if not band or not self._signal.is_cost or math.isnan(level):
            return max(len(self._limits), 1)
        exceeded = sum(level > limit for limit in self._limits)
        self._limits.append(level * (band.high / band.usual) ** math.sqrt(2))  # both levels compared have noise
        del self._limits[exceeded + 1 :]
        return len(self._limits)

    def add(self, level: float, band: Band | None) -> None:
        """A worse level never becomes the usual one by lasting."""
        side = _side_of(self._signal, level, band)
        self._better = [*self._better, self._scaled(level)] if side > 0 else []
        if not side:
            self._usual.append(self._scaled(level))
        elif len(self._better) == BETTER_RUNS:
            self._usual, self._better = deque(self._better, maxlen=MAX_RUNS), []

    def move_to(self, level: float) -> None:
        """Centres the band on `level`. It keeps its width, so that the very next run is compared with it."""
        if not math.isnan(level):
            shift = self._scaled(level) - fmean(self._usual)
            self._usual = deque((value + shift for value in self._usual), maxlen=MAX_RUNS)
            self._better, self._limits = [], []

    def _scaled(self, level: float) -> float:
        return math.log(max(level, self._signal.smallest)) if self._signal.smallest else level


def _side_of(signal: Signal, level: float, band: Band | None) -> int:
    """-1 if the level is worse than the band, 1 if it is better, and 0 if it is inside."""
    if math.isnan(level):
        return -1
    level = max(level, signal.smallest) if signal.smallest else level
    if band is None or band.low <= level <= band.high:
        return 0
    return 1 if (level > band.high) == signal.higher_is_better else -1


def _student_quantile(freedom: int) -> float:
    """The t that is as rare as a normal `_Z`, in a closed form that is near it from 3 degrees of freedom on."""
    return math.sqrt(freedom * math.expm1(_Z**2 * (freedom - 1.5) / (freedom - 1) ** 2))
