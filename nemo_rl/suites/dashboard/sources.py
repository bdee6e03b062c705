"""Finding runs in histories and in log folders. Only a summary of each stays in memory."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from itertools import chain
from pathlib import Path

from nemo_rl.errors import UserError
from nemo_rl.suites.dashboard.log_folders import entry_of_folder, is_log_folder
from nemo_rl.suites.dashboard.signals import first_nan, levels
from nemo_rl.tracking import history
from nemo_rl.tracking.history import Ancestry, Entry, Run

_NAN_VERDICT = re.compile(r".+ is NaN or infinite at step \d+\.")


@dataclass(frozen=True)
class Summary:
    run: Run
    levels: dict[str, float]
    load: Callable[[], Entry]
    ancestry: Ancestry | None = None
    first_nan: str = ""
    is_accepted: bool = False
    log_folder: Path | None = None  # None for a run of a history


def read_recipes(folders: Sequence[Path], until: date | None) -> dict[str, list[Summary]]:
    """Each recipe's runs, oldest first. A run that is found twice counts once, with its verdict if it has one."""
    records, log_dirs = zip(*map(_find, folders), strict=True)
    found: dict[object, Summary] = {}
    for path in chain.from_iterable(records):
        summary = _summary(partial(history.load, path), is_accepted=history.is_accepted(path))
        key = summary.run.recipe, summary.run.suite, summary.run.started
        if key not in found or summary.is_accepted:
            found[key] = summary
    recorded = {summary.run.log_dir for summary in found.values()}
    for path in (path for path in chain.from_iterable(log_dirs) if str(path) not in recorded):
        found[path] = _summary(partial(entry_of_folder, path), log_folder=path)
    recipes = defaultdict(list)
    for summary in sorted(found.values(), key=lambda summary: (summary.run.recipe, summary.run.when)):
        if until is None or summary.run.day <= until:
            recipes[summary.run.recipe].append(summary)
    if not recipes:
        raise UserError(f"--until {until}: every run is later.\n  Give a later night.")
    return dict(recipes)


def has_runs(folder: Path) -> bool:
    return folder.is_dir() and any(_search(folder))


def _summary(load: Callable[[], Entry], is_accepted: bool = False, log_folder: Path | None = None) -> Summary:
    entry = load()
    series = entry.digest.series
    # A suite's verdict covers the metrics that the history does not keep, too.
    nan = first_nan(series) or (entry.run.error if _NAN_VERDICT.fullmatch(entry.run.error) else "")
    return Summary(entry.run, levels(series), load, entry.ancestry, nan, is_accepted, log_folder)


def _find(folder: Path) -> tuple[list[Path], list[Path]]:
    remedy = "Give a history that `nemo-rl suite` wrote, a run's logger.log_dir, or a folder of those."
    if not folder.is_dir():
        raise UserError(f"{folder}: it is not a folder.\n  {remedy}")
    if not any(found := _search(folder)):
        raise UserError(f"{folder}: it holds no history, and there is no metrics.jsonl below it.\n  {remedy}")
    return found


def _search(folder: Path) -> tuple[list[Path], list[Path]]:
    """The history's files below the folder, and the log folders below it."""
    records, log_dirs = set(history.files(folder.resolve())), []
    for below, folders, files in folder.resolve().walk():
        records.update(below / name for name in files if name.endswith(history.SUFFIX))
        if is_log_folder(files + folders):
            log_dirs.append(below)
        folders[:] = [name for name in folders if not name.startswith(".")]
    return sorted(records), sorted(log_dirs)
