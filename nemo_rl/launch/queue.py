"""What Slurm says about jobs."""

import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.errors import RunError

_ANSWER_SECONDS = 60
_ACTIVE = {"PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "SUSPENDED", "REQUEUED", "REQUEUE_HOLD", "RESIZING"}


@dataclass(frozen=True)
class JobState:
    state: str
    time_left: str
    where: str  # its nodes, or why it waits

    @property
    def active(self) -> bool:
        return self.state in _ACTIVE


def submitted_jobs(folder: Path) -> list[str]:
    """The ids that the folder's continue.sh has recorded."""
    return (folder / "jobs").read_text().split() if (folder / "jobs").exists() else []


def job_states(ids: Sequence[str]) -> dict[str, JobState]:
    """The states by job id. Slurm forgets a job some minutes after its end, and such a job is left out."""
    if not ids:
        return {}
    jobs = ",".join([*ids, ids[0]])  # given just one id, squeue fails if that is forgotten
    command = ["squeue", "--noheader", "--states=all", f"--jobs={jobs}", "--format=%i %T %L %R"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"Slurm cannot be asked: {error}") from None
    if result.returncode:
        raise RunError(f"Slurm cannot be asked: {result.stderr.strip()}")
    rows = (line.split(maxsplit=3) for line in result.stdout.splitlines())
    return {row[0]: JobState(row[1], row[2], "".join(row[3:])) for row in rows}
