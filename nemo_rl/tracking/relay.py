"""Copying metrics.jsonl to a logger from a background thread, so that the logger cannot stop or slow the run.

The file is the queue: after an outage or a resume, the logger is reopened and given every step again.
"""

import json
import logging
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from nemo_rl.tracking.metrics import Metrics

logger = logging.getLogger(__name__)

RETRY_SECONDS, SILENCE_SECONDS, CLOSE_SECONDS = 60.0, 60.0, 30.0


class LoggerBackend(Protocol):
    """An outside logger, such as TensorBoard or W&B."""

    name: str

    def open(self) -> None:
        """Called at the start and after any failure. `write` then gets every step from the first."""

    def write(self, step: int, metrics: Metrics) -> None: ...

    def close(self, run_failed: bool) -> None:
        """Called once every step is written."""

    def abandon(self) -> None:
        """Called from another thread while a call may hang. Nothing that is left may hold up the exit."""


class Relay:
    def __init__(self, backend: LoggerBackend, source: Path) -> None:
        self._backend, self._source = backend, source
        self._has_grown, self._closing = threading.Event(), threading.Event()
        self._busy_since: float | None = None
        self._is_down = self._is_done = self._run_failed = False
        self._thread = threading.Thread(target=self._keep_trying, name=backend.name, daemon=True)
        self._thread.start()

    def notify(self) -> None:
        """Tells the thread that the file has grown."""
        since = self._busy_since
        if since is not None and time.monotonic() - since > SILENCE_SECONDS:
            self._report_outage(f"it has given no answer for {time.monotonic() - since:.0f} s")
        self._has_grown.set()

    def close(self, run_failed: bool) -> None:
        self._run_failed = run_failed
        self._closing.set()
        self._has_grown.set()
        self._thread.join(CLOSE_SECONDS)
        if not self._is_done:
            self._is_done = self._is_down = True  # no more tries or warnings
            self._backend.abandon()
            message = "%s did not get every step. %s has them all, and a resume sends them."
            logger.warning(message, self._backend.name, self._source)

    def _keep_trying(self) -> None:
        is_last_try = False
        while not (self._is_done or is_last_try):
            is_last_try = self._closing.is_set()
            try:
                self._copy()
            except Exception as error:  # whatever a logger raises, training goes on
                self._busy_since = None
                self._report_outage(f"{type(error).__name__}: {error}")
                self._closing.wait(RETRY_SECONDS)

    def _copy(self) -> None:
        self._call(self._backend.open)
        with self._source.open("rb") as file:
            line, is_last_round = b"", False
            while not is_last_round:
                self._has_grown.clear()
                is_last_round = self._closing.is_set()
                while (line := line + file.readline()).endswith(b"\n"):
                    row, line = json.loads(line), b""
                    step, _ = row.pop("step"), row.pop("format_version")
                    self._call(self._backend.write, step, {k: math.nan if v is None else v for k, v in row.items()})
                    if self._is_down:
                        self._is_down = False
                        logger.info("%s is back, and gets the steps that it missed.", self._backend.name)
                if not is_last_round:
                    self._has_grown.wait()
        self._call(self._backend.close, self._run_failed)
        self._is_done = True

    def _call[*Arguments](self, method: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        self._busy_since = time.monotonic()
        method(*arguments)
        self._busy_since = None

    def _report_outage(self, cause: str) -> None:
        if not self._is_down:
            self._is_down = True
            logger.warning("%s is down (%s). Training goes on, into %s.", self._backend.name, cause, self._source)
