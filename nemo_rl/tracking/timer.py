import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LASTING_SECONDS = 0.05


class Timer:
    """Adds up the seconds spent in each phase since the last `take`."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._apart = 0.0
        self.on_phase: Callable[[str], None] = lambda phase: None

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        self.on_phase(phase)
        start = self._now()
        yield
        self._seconds[phase] += self._now() - start

    @contextmanager
    def apart(self, phase: str) -> Iterator[None]:
        """An interruption, whose seconds are left out of the phases around it."""
        start = self._now()
        yield
        seconds = self._now() - start
        self._seconds[phase] += seconds
        self._apart += seconds

    def take(self) -> dict[str, float]:
        seconds, self._seconds = dict(self._seconds), defaultdict(float)
        return seconds

    def _now(self) -> float:
        return time.perf_counter() - self._apart


def if_it_lasts(announce: Callable[[str], None]) -> Callable[[str], None]:
    """Most phases are over in less time than it takes to write their name to a file, while the policy waits."""
    waiting: list[asyncio.TimerHandle] = []

    def on_phase(phase: str) -> None:
        if waiting:
            waiting.pop().cancel()
        waiting.append(asyncio.get_running_loop().call_later(_LASTING_SECONDS, announce, phase))

    return on_phase
