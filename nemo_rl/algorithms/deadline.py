"""Reasons to end a run early, after the step in progress is saved: a signal, or the job's time running out."""

import asyncio
import logging
import os
import signal
import time

import psutil

logger = logging.getLogger(__name__)

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Deadline:
    def __init__(self, seconds: int | None) -> None:
        # A Slurm job's clock started with its allocation, before this process did.
        started = float(os.environ.get("SLURM_JOB_START_TIME") or psutil.Process().create_time())
        self._end = None if seconds is None else started + seconds
        self._step_started, self._longest_step = time.time(), 0.0
        self._signal: signal.Signals | None = None

    def catch_signals(self) -> None:
        for number in SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._note, number)

    def _note(self, number: signal.Signals) -> None:
        logger.info("Got %s: the run will save and exit after this step.", number.name)
        self._signal = number

    def start_timing(self) -> None:
        self._step_started = time.time()

    def is_near(self) -> bool:
        """After each step: whether another and then a save might not fit. A save is allowed as long as a step."""
        self._longest_step = max(self._longest_step, time.time() - self._step_started)
        self.start_timing()
        if self._end is not None and time.time() + 2 * self._longest_step > self._end:
            logger.info("checkpointing.checkpoint_must_save_by is near: the run saves and exits.")
            return True
        return self._signal is not None
