"""Where a signal's level should be tonight, going by earlier healthy nights."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import fmean

from nemo_rl.dashboard.signals import Signal

FEWEST, MOST = 3, 30  # runs in a band
BETTER_FOR, WORSE_FOR = 3, 14  # runs in a row on one side, after which that is the usual level
_Z = 3.6  # 1 healthy level in 6,000 is worse than its band: a suite of 100 recipes has 500 levels a night
_WIDEST = 8  # deviations; a band of 3 to 6 runs would otherwise let a collapse through
_LEAST_SCALE = 0.4  # so that a reward near 0 has a tolerance too


@dataclass(frozen=True)
class Band:
    low: float
    usual: float
    high: float


class Baseline:
    """Of one signal, for one recipe with one config hash."""

    def __init__(self, signal: Signal) -> None:
        self._signal = signal
        self._usual: deque[float] = deque(maxlen=MOST)
        self._outside: list[float] = []
        self._side = 0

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

    def add(self, level: float, band: Band | None) -> bool:
        """Of a run that passed. Returns whether the band has moved to a new level."""
        if math.isnan(level):
            return False
        side = side_of(self._signal, level, band)
        scaled = math.log(max(level, self._signal.smallest)) if self._signal.smallest else level
        self._outside, self._side = [*(self._outside if side == self._side else ()), scaled], side
        if not side:
            self._outside = []
            self._usual.append(scaled)
        elif len(self._outside) == (BETTER_FOR if side > 0 else WORSE_FOR):
            self._usual, self._outside = deque(self._outside, maxlen=MOST), []
            return True
        return False


def side_of(signal: Signal, level: float, band: Band | None) -> int:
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
