"""What `nemo-rl status` shows of a run, from its status file, its jobs' folders and its launcher."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from nemo_rl.errors import RunError, UserError
from nemo_rl.launch.attempts import attempts_of, status_of
from nemo_rl.launch.launcher import JobState, launcher_of, submitted_jobs
from nemo_rl.launch.slurm import job_states
from nemo_rl.launch.training import FORMAT_VERSION, RECORD, submitted_at, submitted_folder
from nemo_rl.tracking.status import FAILED, FINISHED, PAUSED, Status, read_status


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
    folder = submitted_folder(log_dir)
    try:
        states = _states(folder, log_dir)
    except RunError as failure:
        states, unknown = None, f"unknown. {failure}"
    status = read_status(log_dir)
    ids = submitted_jobs(folder) if folder else _own_jobs(log_dir)
    jobs = {job: unknown if states is None else _describe(job, states, folder) for job in ids}
    chain = _newest_chain(folder, ids) if folder else ids
    error = _first_error(folder, chain) if folder else None
    stages = {state.stage for state in (states or {}).values()}
    known = status or Status()
    if not status or _is_of_an_earlier_job(status, chain, ids, submitted_at(log_dir)):  # only its progress holds
        phase = FAILED if error else "starting" if "running" in stages else "not started"
        status, known = None, replace(known, phase=phase, error=None)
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
        job_logs=launcher_of(folder).job_logs(folder) if folder else None,
    )


def _own_jobs(log_dir: Path) -> list[str]:
    """The job of a run whose user called sbatch."""
    return [status.slurm_job] if (status := read_status(log_dir)) and status.slurm_job else []


def _states(folder: Path | None, log_dir: Path) -> dict[str, JobState]:
    if not folder:
        return job_states(_own_jobs(log_dir))
    launcher = launcher_of(folder)
    states = launcher.states(folder)
    launcher.fetch(folder, log_dir)
    return states


def _describe(job: str, states: dict[str, JobState], folder: Path | None) -> str:
    if state := states.get(job):
        return state.text
    if folder and (attempts := attempts_of(folder, job)) and (status := status_of(attempts[-1])) is not None:
        return f"ended with status {status}"
    return "ended"


def _newest_chain(folder: Path, ids: list[str]) -> list[str]:
    """Each run of continue.sh starts a chain."""
    followers = {path.read_text().strip() for path in folder.glob("*.next")}
    start = max((index for index, job in enumerate(ids) if job not in followers), default=0)
    return ids[start:]


def _is_of_an_earlier_job(status: Status, chain: list[str], ids: list[str], submitted: float) -> bool:
    return status.slurm_job not in chain and (status.slurm_job in ids or status.updated < submitted)


def _first_error(folder: Path, chain: list[str]) -> str | None:
    for job in chain:
        for attempt in attempts_of(folder, job):
            if (error := attempt / "error").exists():
                return f"job {job}: {error.read_text(errors='replace').rstrip()}"
    return None


def _is_gone(status: Status, ids: list[str], states: dict[str, JobState] | None) -> bool:
    writers = [job for job in ids if status.slurm_job in (job, None)]
    if states is None or not writers or (status.is_of_this_host and not status.slurm_job):
        return status.is_gone_from_this_host
    return not any(job in states and states[job].stage == "running" for job in writers)
