"""Reading a log folder that no suite has judged as a run of the history."""

import time
from collections import Counter
from collections.abc import Collection
from datetime import datetime
from pathlib import Path

from nemo_rl.suites.dashboard.signals import first_nan
from nemo_rl.tracking import history
from nemo_rl.tracking.history import Entry, Run
from nemo_rl.tracking.samples import launch_folders
from nemo_rl.tracking.status import FAILED, FINISHED, PAUSED, Status, read_status

_LONGEST_SILENCE_S = 6 * 3600


def is_log_folder(names: Collection[str]) -> bool:
    """A run that died as it started has no metrics yet."""
    return "metrics.jsonl" in names or ("status.json" in names and (".lock" in names or "exp_001" in names))


def naming_path(log_dir: Path) -> Path:
    """A suite's log folders are all called `logs`, so there the parent names the run."""
    return log_dir.parent if log_dir.name == "logs" else log_dir


def short_names(log_dirs: Collection[Path]) -> dict[Path, str]:
    """The shortest end of each path that no other has."""
    ends = {}
    for log_dir in log_dirs:
        parts = (log_dir if log_dir.parent in log_dirs else naming_path(log_dir)).parts[1:]
        ends[log_dir] = ["/".join(parts[start:]) for start in reversed(range(len(parts)))]
    uses = Counter(end for own in ends.values() for end in own)
    return {path: next((end for end in own if uses[end] == 1), str(path)) for path, own in ends.items()}


def entry_of_folder(log_dir: Path) -> Entry:
    """Folders of one name are runs of one recipe."""
    recipes = (launch / "config.yaml" for launch in reversed(launch_folders(log_dir)))
    stamped = next(path for path in (*recipes, log_dir / "metrics.jsonl", log_dir) if path.exists())
    started = datetime.fromtimestamp(stamped.stat().st_mtime).astimezone()
    name = naming_path(log_dir).name
    status, error = _outcome(read_status(log_dir))
    entry = history.entry_of(Run(recipe=name, started=started, status=status, error=error), log_dir)
    if status == "unchecked" and (nan := first_nan(entry.digest.series)):
        entry.run.status, entry.run.error = "failed", nan
    return entry


def _outcome(status: Status | None) -> tuple[history.RunOutcome, str]:
    if status is None or status.phase == FINISHED:
        return "unchecked", ""
    place = f"at step {status.step} of {status.last_step}"
    if status.phase == FAILED:
        return "unfinished", f"It stopped {place}.\n{status.error}"
    is_silent = time.time() - status.updated > max(_LONGEST_SILENCE_S, 2 * status.longest_step_s)
    if status.phase != PAUSED and (status.is_gone_from_this_host or is_silent):
        return "unfinished", f"It was killed, or hangs, {place}, during {status.phase}."
    return "running", ""
