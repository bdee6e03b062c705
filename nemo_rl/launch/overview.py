"""What `nemo-rl status` shows of a run, from its status file, its jobs' folders and Slurm."""

import time
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.errors import RunError, UserError
from nemo_rl.launch.queue import JobState, job_states, submitted_jobs
from nemo_rl.launch.training import FORMAT_VERSION, RECORD
from nemo_rl.tracking.status import FAILED, FINISHED, PAUSED, Status, read_state, read_status


@dataclass(frozen=True)
class Overview:
    run: str
    jobs: dict[str, str]
    phase: str
    step: int
    last_step: int
    seconds_since_update: int | None
    checkpoint: str | None
    first_error: str | None
    job_logs: str | None
    format_version: int = FORMAT_VERSION

    def __str__(self) -> str:
        age = "" if self.seconds_since_update is None else f" (as of {self.seconds_since_update} s ago)"
        rows = [
            ("run", self.run),
            *((f"job {job}", state) for job, state in self.jobs.items()),
            ("phase", self.phase + age),
            ("step", f"{self.step} of {self.last_step}" if self.last_step else "none yet"),
            ("checkpoint", self.checkpoint or "none"),
            ("first error", (self.first_error or "none").replace("\n", "\n" + " " * 12)),
            *[("job logs", self.job_logs)] * bool(self.job_logs),
        ]
        return "\n".join(f"{name:<12} {text}" for name, text in rows)


def find_runs(folder: Path) -> list[Path]:
    """The runs in `folder`, which is one run's log folder or a sweep's."""
    candidates = [folder, *sorted(folder.glob("*/"))]
    runs = [path for path in candidates if (path / RECORD).is_file() or (path / "status.json").is_file()]
    if not runs:
        raise UserError(f"{folder}: no run was submitted or started here.\n  Give the recipe's logger.log_dir.")
    return runs


def overview(log_dir: Path) -> Overview:
    status = read_status(log_dir)
    folder = read_state(log_dir / RECORD, FORMAT_VERSION, "submission", lambda record: Path(record["folder"]))
    ids = submitted_jobs(folder) if folder else []
    ids += [status.slurm_job] if status and status.slurm_job and not ids else []
    try:
        states = job_states(ids)
        jobs = {job: _describe(job, states, folder) for job in ids}
    except RunError as failure:
        states, jobs = None, dict.fromkeys(ids, f"unknown. {failure}")
    error = _first_error(folder, ids) if folder else None
    known = status or Status(phase=FAILED if error else "not started")
    is_killed = status and status.phase not in (FINISHED, PAUSED, FAILED) and _is_gone(status, ids, states)
    return Overview(
        run=str(log_dir),
        jobs=jobs,
        phase=f"killed during {known.phase}" if is_killed else known.phase,
        step=known.step,
        last_step=known.last_step,
        seconds_since_update=round(time.time() - status.updated) if status else None,
        checkpoint=known.checkpoint,
        first_error=error or known.error,
        job_logs=str(folder) if folder else None,
    )


def _attempts(folder: Path, job: str) -> list[Path]:
    """A job's log folders: the first, and one for each time that it was requeued."""
    return sorted(folder.glob(f"{job}-*logs"), key=lambda path: (len(path.name), path.name))


def _describe(job: str, states: dict[str, JobState], folder: Path | None) -> str:
    if state := states.get(job):
        if state.state == "RUNNING":
            return f"RUNNING on {state.where}, {state.time_left} left"
        return f"{state.state} {state.where}" if state.active else state.state
    if folder and (attempts := _attempts(folder, job)) and (status := attempts[-1] / "status").exists():
        return f"ended with status {status.read_text()}"
    return "ended"


def _first_error(folder: Path, ids: list[str]) -> str | None:
    """The first error of the newest chain of jobs. Each run of continue.sh starts a chain."""
    followers = {path.read_text().strip() for path in folder.glob("*.next")}
    start = max((index for index, job in enumerate(ids) if job not in followers), default=0)
    for job in ids[start:]:
        for attempt in _attempts(folder, job):
            if (error := attempt / "error").exists():
                return f"job {job}: {error.read_text(errors='replace').rstrip()}"
    return None


def _is_gone(status: Status, ids: list[str], states: dict[str, JobState] | None) -> bool:
    if status.slurm_job in ids and states is not None:
        return status.slurm_job not in states or states[status.slurm_job].state not in ("RUNNING", "SUSPENDED")
    return status.is_gone_from_this_host
