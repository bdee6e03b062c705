"""A run's state: `status.json` for `nemo-rl status`, and the marker files by which `nemo-rl node` follows it."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil
import pydantic

from nemo_rl.config.secrets import concealed
from nemo_rl.errors import UserError
from nemo_rl.files import write_whole

FORMAT_VERSION = 1
FINISHED, PAUSED, FAILED = "finished", "paused", "failed"
AGAIN = "again"


@pydantic.dataclasses.dataclass(frozen=True, config={"extra": "forbid"})
class Status:
    """The stored format of status.json."""

    phase: str = "starting"
    step: int = 0  # the last complete step
    last_step: int = 0
    checkpoint: str | None = None
    error: str | None = None
    longest_step_s: float = 0
    longest_save_s: float = 0
    slurm_job: str | None = None
    host: str = ""
    pid: int = 0
    updated: float = 0
    format_version: int = FORMAT_VERSION

    @property
    def is_of_this_host(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def is_gone_from_this_host(self) -> bool:
        return self.is_of_this_host and not psutil.pid_exists(self.pid)


def read_status(log_dir: Path) -> Status | None:
    return read_state(log_dir / "status.json", FORMAT_VERSION, "launch", lambda values: Status(**values))


def read_state[State](path: Path, newest: int, writer: str, parse: Callable[[Any], State]) -> State | None:
    """Reads a JSON file that each `writer`, a launch or a submission, replaces. None if there is no such file."""
    try:
        values = json.loads(path.read_bytes())
        if values["format_version"] > newest:
            raise UserError(f"{path}: written by a later release.\n  Upgrade nemo-rl.")
        return parse(values)
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError):
        raise UserError(f"{path}: damaged.\n  Delete it; the next {writer} writes it anew.") from None


def job_folder() -> Path | None:
    """The attempt's log folder, under `nemo-rl node`."""
    return Path(folder) if (folder := os.environ.get("NEMO_RL_JOB_DIR")) else None


def ask_for_new_attempt() -> None:
    """Has the nodes end as if one were lost, so that their launcher starts them again."""
    if folder := job_folder():
        (folder / AGAIN).touch()


def note_first_error(folder: Path, message: str) -> None:
    with contextlib.suppress(FileExistsError), (folder / "error").open("x", errors="backslashreplace") as file:
        file.write(concealed(message) + "\n")


class StatusFile:
    def __init__(self, log_dir: Path, last_step: int) -> None:
        self._path, self.earlier = log_dir / "status.json", Status()
        with contextlib.suppress(UserError):  # the earlier file only holds hints, and is replaced now
            self.earlier = read_status(log_dir) or self.earlier
        job = os.environ.get("SLURM_JOB_ID")
        self._status = Status(last_step=last_step, slurm_job=job, host=socket.gethostname(), pid=os.getpid())
        self.enter("starting")

    def update(self, **values: Any) -> None:
        self._status = replace(self._status, updated=time.time(), **values)
        with contextlib.suppress(OSError):  # a full disk must show as the metrics' or the checkpoint's failure
            write_whole(self._path, json.dumps(asdict(self._status), indent=2).encode(), durable=False)

    def enter(self, phase: str) -> None:
        self.update(phase=phase)
        if folder := job_folder():
            if phase == FINISHED:
                (folder / FINISHED).touch()
            elif phase == "starting":  # a job's second training
                (folder / FINISHED).unlink(missing_ok=True)
                write_whole(folder / "trainer.pid", str(os.getpid()).encode(), durable=False)

    def saved(self, checkpoint: Path, longest_save_s: float) -> None:
        self.update(checkpoint=str(checkpoint), longest_save_s=longest_save_s)
        if folder := job_folder():
            (folder / "saved").touch()

    @contextlib.contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and self._status.checkpoint:  # it can be resumed
                self.update(phase=PAUSED)
                raise
            message = concealed(str(error)) or type(error).__name__
            self.update(phase=FAILED, error=message)
            if folder := job_folder():
                with contextlib.suppress(OSError):
                    note_first_error(folder, message)
            raise
