"""Reasons to end a run early, after the step in progress is saved: a signal, or the job's time running out."""

import asyncio
import logging
import math
import os
import signal
import time
from collections.abc import Awaitable, Callable
from typing import Any

import psutil

from nemo_rl.tracking.status import job_folder

logger = logging.getLogger(__name__)

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
SWEEP_START = "NEMO_RL_SWEEP_START"  # the variable in which a sweep tells its runs when the command began
_SLACK = 1.2  # the next step and save may be the longest yet
_EXIT_SECONDS = 30  # for the workers, Ray and the job to end before Slurm ends them


class Deadline:
    def __init__(self, seconds: int | None, expected_step: float = 0, saves: bool = True) -> None:
        """`expected_step` is an earlier job's longest, which may have validated where this one has not yet.

        A run that never saves gains nothing by stopping early, and has no deadline.
        """
        self._saves = saves
        # A Slurm job's clock started with its allocation, before this process did.
        earlier = os.environ.get("SLURM_JOB_START_TIME") or os.environ.get(SWEEP_START)
        started = float(earlier or psutil.Process().create_time())
        self._save_by = math.inf if seconds is None else started + seconds
        self._step_started, self._expected_step = time.time(), expected_step
        self._signalled = asyncio.Event()
        self.longest_step, self.reached = 0.0, False

    @property
    def has_time_limit(self) -> bool:
        return self._saves and min(self._save_by, _end_of_job()) < math.inf

    @property
    def was_signalled(self) -> bool:
        return self._signalled.is_set()

    def catch_signals(self) -> None:
        for number in SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, self._note, number)

    def _note(self, number: signal.Signals) -> None:
        if not self.was_signalled:  # `timeout` sends it twice
            logger.info("Got %s: the run will save and exit after this step.", number.name)
        self._signalled.set()
        self.reached = True

    async def unless_signalled[Result](self, work: Callable[[], Awaitable[Result]]) -> Result | None:
        """Runs work that a save does not need. After a signal the work is dropped, and the result is None."""
        if self.was_signalled:
            return None
        task: asyncio.Future[Any] = asyncio.ensure_future(work())
        signalled = asyncio.create_task(self._signalled.wait())
        try:
            await asyncio.wait([task, signalled], return_when=asyncio.FIRST_COMPLETED)
            return task.result() if task.done() else None
        finally:
            task.cancel()
            signalled.cancel()

    def start_timing(self) -> None:
        self._step_started = time.time()

    def is_near(self, save: float | None = None) -> bool:
        """Whether another step and then a save might not fit in time. An unmeasured save counts as a step."""
        self.longest_step = max(self.longest_step, time.time() - self._step_started)
        self.start_timing()
        step = max(self.longest_step, self._expected_step)
        save = step if save is None else save
        needed = _SLACK * (max(step, save) + save)  # a save in the background must end before the next begins
        ends = {
            "checkpointing.checkpoint_must_save_by": self._save_by,
            "The job's time limit": _end_of_job() - _EXIT_SECONDS,
        }
        reason = next((name for name, end in ends.items() if self._saves and time.time() + needed > end), None)
        if reason:
            logger.info("%s is near: the run saves and exits. A step takes %.1f s, a save %.1f s.", reason, step, save)
        self.reached = reason is not None or self.was_signalled
        return self.reached


def _end_of_job() -> float:
    """ray.sub keeps the time in a file, since it may change. The file holds a word if the job has no limit."""
    folder = job_folder()
    text = (folder / "end_time").read_text().strip() if folder else os.environ.get("SLURM_JOB_END_TIME", "")
    return float(text) if text.isdigit() else math.inf
