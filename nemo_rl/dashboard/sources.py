"""Finding runs in histories and in log folders. Only a summary of each stays in memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from functools import partial
from pathlib import Path

from nemo_rl.dashboard.signals import levels
from nemo_rl.errors import UserError
from nemo_rl.tracking import history
from nemo_rl.tracking.digest import launch_folders
from nemo_rl.tracking.history import Entry, Run


@dataclass(frozen=True)
class Summary:
    run: Run
    levels: dict[str, float]
    load: Callable[[], Entry]


def read_recipes(folders: Sequence[Path], until: date | None) -> dict[str, list[Summary]]:
    """Each recipe's runs, oldest first. A run that is found twice counts once."""
    found: dict[str, dict[object, Summary]] = defaultdict(dict)
    for folder in folders:
        for load in _loaders(folder):
            entry = load()
            run = entry.run
            if until is None or run.day <= until:
                key = run.suite, run.started, run.log_dir
                found[run.recipe][key] = Summary(run, levels(entry.digest.series), load)
    if not found:
        raise UserError(f"--until {until}: every run is later.\n  Give a later night.")
    return {
        name: sorted(found[name].values(), key=lambda own: (own.run.day, own.run.started)) for name in sorted(found)
    }


def _loaders(folder: Path) -> list[Callable[[], Entry]]:
    remedy = "Give a history that `nemo-rl suite` wrote, a run's logger.log_dir, or a folder of those."
    if not folder.is_dir():
        raise UserError(f"{folder}: it is not a folder.\n  {remedy}")
    if records := history.files(folder):
        return [partial(history.load, path) for path in records]
    if log_dirs := sorted(_log_dirs(folder.resolve())):
        return [partial(_entry_of_folder, path) for path in log_dirs]
    raise UserError(f"{folder}: it holds no history, and there is no metrics.jsonl below it.\n  {remedy}")


def _log_dirs(root: Path) -> Iterator[Path]:
    for folder, folders, files in root.walk():
        if "metrics.jsonl" in files:
            yield folder
        folders[:] = [name for name in folders if not name.startswith(".")]


def _entry_of_folder(log_dir: Path) -> Entry:
    """Folders of one name are runs of one recipe. A suite's are all called `logs`, so there the parent names it."""
    recipes = (launch / "config.yaml" for launch in reversed(launch_folders(log_dir)))
    stamped = next((path for path in recipes if path.exists()), log_dir / "metrics.jsonl")
    started = datetime.fromtimestamp(stamped.stat().st_mtime).astimezone()
    name = log_dir.parent.name if log_dir.name == "logs" else log_dir.name
    return history.entry_of(Run(recipe=name, started=started, status="unchecked"), log_dir)
