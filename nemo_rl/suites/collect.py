"""Recording a suite's folder in the history and as JUnit XML."""

import contextlib
import logging
import re
from collections import deque
from datetime import date, datetime
from pathlib import Path

from nemo_rl.config.secrets import concealed
from nemo_rl.errors import RunError, UserError
from nemo_rl.launch.launcher import launcher_of
from nemo_rl.suites.jobs import active_jobs, wait_for
from nemo_rl.suites.junit import write_junit
from nemo_rl.suites.manifest import OUTPUT, Manifest
from nemo_rl.suites.revision import Revision
from nemo_rl.suites.verdict import SuiteVerdict
from nemo_rl.tracking.history import NEVER_STARTED, Check, Run, RunOutcome, entry_of, write
from nemo_rl.tracking.status import read_status

logger = logging.getLogger(__name__)

_LINES_KEPT = 12
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def collect(folder: Path, history: Path, junit: Path | None, wait: bool) -> None:
    """Raises `RunError` if a script failed, once everything is written. Collecting again replaces the records."""
    folder = folder.resolve()
    manifest = Manifest.read(folder)
    folders = [folder / name for name in manifest.gpus]
    if wait:
        wait_for(folders)
    elif jobs := active_jobs(folders):
        raise UserError(f"{folder}: its jobs {', '.join(jobs)} have not ended.\n  Collect it later, or add --wait.")
    runs, seconds = [], {}
    for script_dir in folders:
        revision = Revision(commit=manifest.commit, subject=manifest.subject)
        try:
            revision = Revision.read(script_dir) or revision
            verdict = SuiteVerdict.read(script_dir) or SuiteVerdict(NEVER_STARTED)
            run = _run(manifest, revision, script_dir, verdict)
            entry = entry_of(run, script_dir / "logs", revision.ancestry)
        except UserError as error:  # one damaged file does not cost the other scripts their records
            verdict = SuiteVerdict(str(error))
            run = _run(manifest, revision, script_dir, verdict)
            entry = entry_of(run, script_dir / "no logs", revision.ancestry)
            entry.run.log_dir = str(script_dir / "logs")
        write(history, entry)
        write(folder, entry)  # so that a dashboard of this folder has the verdict too
        runs.append(run)
        seconds[run.recipe] = verdict.seconds
        logger.info(f"FAIL {run.recipe}: {run.error}".replace("\n", "\n    ") if run.error else f"PASS {run.recipe}")
    junit = junit or folder / "junit.xml"
    write_junit(junit, manifest, runs, seconds)
    logger.info("Recorded in %s and %s.", history, junit)
    if failed := sum(bool(run.error) for run in runs):
        raise RunError(f"{manifest.suite} failed at {manifest.commit[:10]}: {failed} of {len(runs)} scripts.")


def _run(manifest: Manifest, revision: Revision, folder: Path, verdict: SuiteVerdict) -> Run:
    status: RunOutcome = "passed" if verdict.checks else "unchecked"
    error = verdict.failure or ""
    if error:
        status = "failed" if verdict.final else "unfinished"
    if status == "unfinished":
        error = _COLOUR.sub("", f"{error}\n{_cause(folder)}").strip()
    return Run(
        recipe=folder.name,
        suite=manifest.suite,
        started=datetime.fromisoformat(manifest.started),
        night=date.fromisoformat(manifest.night),
        commit=revision.commit,
        subject=revision.subject,
        status=status,
        checks=[Check(expression=c.expression, value=c.detail, passed=c.passed) for c in verdict.checks],
        error=concealed(error),
        gpu_hours=manifest.gpus[folder.name] * verdict.seconds / 3600,
    )


def _cause(folder: Path) -> str:
    """The end of the log, after the first line of the run's error if a long message pushed that line out."""
    tail = _log_tail(folder)
    with contextlib.suppress(UserError):  # the log says enough if this file is damaged
        status = read_status(folder / "logs")
        if status and status.error and (first := status.error.partition("\n")[0]) not in tail:
            return f"{first}\n{tail}"
    return tail


def _log_tail(folder: Path) -> str:
    """The end of the log that is nearest to the cause."""
    for pattern in (OUTPUT, "*-logs/ray-driver.log", "slurm-*.out"):
        if logs := [path for path in folder.glob(pattern) if path.stat().st_size]:
            with max(logs, key=lambda path: path.stat().st_mtime).open(errors="replace") as file:
                return "".join(deque((line for line in file if not line.startswith("FAIL ")), _LINES_KEPT))
    return "\n".join(f"Job {job}: {state.text}" for job, state in launcher_of(folder).states(folder).items())
