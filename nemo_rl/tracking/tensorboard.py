"""Logging to TensorBoard, with one event file for all the launches of a run."""

import os
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from nemo_rl.tracking.metrics import Metrics


class TensorBoard:
    name = "TensorBoard"

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def open(self) -> None:
        """The file is written anew, so that no reader can see a step that a resume has taken back."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for earlier in self._folder.glob("events.out.tfevents.*"):
            earlier.unlink()
        self._path = self._folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._append(file_version="brain.Event:2")
        self._append(session_log=SessionLog(status=SessionLog.START))  # a TensorBoard that is watching starts over

    def write(self, step: int, metrics: Metrics) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._append(step=step, summary=Summary(value=values))

    def _append(self, **fields: object) -> None:
        # Not EventFileWriter: it writes in another thread, where a full disk shows late or not at all.
        with self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    def close(self, run_failed: bool) -> None:
        """Nothing is held open."""

    def abandon(self) -> None:
        """Nothing is held open."""
