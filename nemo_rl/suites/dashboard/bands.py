"""Where a signal's level should be tonight, going by earlier healthy nights."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import fmean

from nemo_rl.suites.dashboard.signals import Signal

FEWEST, MOST = 3, 30  # runs in a band
BETTER_FOR = 3  # runs in a row that are better than the band, after which that is the usual level
_Z = 3.6  # 1 healthy level in 6,000 is worse than its band: a suite of 100 recipes has 500 levels a night
_WIDEST = 8  # deviations; a band of 3 to 6 runs would otherwise let a collapse through
_LEAST_SCALE = 0.4  # so that a reward near 0 has a tolerance too


@dataclass(frozen=True)
class Band:
    low: float
    usual: float
    high: float


class Baseline:
    """Of one signal, for one recipe."""

    def __init__(self, signal: Signal) -> None:
        self._signal = signal
        self._usual: deque[float] = deque(maxlen=MOST)
        self._better: list[float] = []
        self._limits: list[float] = []  # of a cost that has risen: above each, it has risen once more

    def band(self) -> Band | None:
        """A prediction interval, which is wide while there are few nights to go by."""
        count, signal = len(self._usual), self._signal
        if count < FEWEST:
            return None
        centre = fmean(self._usual)
        deviation = math.sqrt(sum((value - centre) ** 2 for value in self._usual) / (count - 1))
        margin = min(_student_quantile(count - 1), _WIDEST) * deviation * math.sqrt(1 + 1 / count)
        if signal.smallest:
            margin = min(max(margin, math.log1p(signal.tolerance)), 30)
            return Band(math.exp(centre - margin), math.exp(centre), max(math.exp(centre + margin), signal.harmless))
        margin = max(margin, signal.tolerance * max(abs(centre), _LEAST_SCALE))
        return Band(centre - margin, centre, centre + margin)

    def times_worse(self, level: float, band: Band | None) -> int:
        """0 unless it is worse than the band. A cost that rises again, from a level outside it, counts again."""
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
        elif len(self._better) == BETTER_FOR:
            self._usual, self._better = deque(self._better, maxlen=MOST), []

    def move_to(self, level: float) -> None:
        """The band keeps its width, so that the very next run is guarded."""
        if not math.isnan(level):
            shift = self._scaled(level) - fmean(self._usual)
            self._usual = deque((value + shift for value in self._usual), maxlen=MOST)
            self._better, self._limits = [], []

    def _scaled(self, level: float) -> float:
        return math.log(max(level, self._signal.smallest)) if self._signal.smallest else level


def _side_of(signal: Signal, level: float, band: Band | None) -> int:
    """-1 is worse than the band, and 1 better."""
    if math.isnan(level):
        return -1
    level = max(level, signal.smallest) if signal.smallest else level
    if band is None or band.low <= level <= band.high:
        return 0
    return 1 if (level > band.high) == signal.higher_is_better else -1


def _student_quantile(freedom: int) -> float:
    """The t that is as rare as a normal `_Z`, in a closed form that is near it from 3 degrees of freedom on."""
    return math.sqrt(freedom * math.expm1(_Z**2 * (freedom - 1.5) / (freedom - 1) ** 2))
