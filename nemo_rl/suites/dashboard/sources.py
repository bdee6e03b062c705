"""Finding runs in histories and in log folders. Only a summary of each stays in memory."""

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


@dataclass(frozen=True)
class Summary:
    run: Run
    levels: dict[str, float]
    load: Callable[[], Entry]
    ancestry: Ancestry | None = None
    first_nan: str = ""
    is_accepted: bool = False


def read_recipes(folders: Sequence[Path], until: date | None) -> dict[str, list[Summary]]:
    """Each recipe's runs, oldest first. A run that is found twice counts once, with its verdict if it has one."""
    records, log_dirs = zip(*map(_find, folders), strict=True)
    found: dict[object, Summary] = {}
    for path in chain.from_iterable(records):
        summary = _summary(partial(history.load, path), history.is_accepted(path))
        key = summary.run.recipe, summary.run.suite, summary.run.started
        if key not in found or summary.is_accepted:
            found[key] = summary
    recorded = {summary.run.log_dir for summary in found.values()}
    for path in (path for path in chain.from_iterable(log_dirs) if str(path) not in recorded):
        found[path] = _summary(partial(entry_of_folder, path), is_accepted=False)
    recipes = defaultdict(list)
    for summary in sorted(found.values(), key=lambda summary: (summary.run.recipe, summary.run.when)):
        if until is None or summary.run.day <= until:
            recipes[summary.run.recipe].append(summary)
    if not recipes:
        raise UserError(f"--until {until}: every run is later.\n  Give a later night.")
    return dict(recipes)


def _summary(load: Callable[[], Entry], is_accepted: bool) -> Summary:
    entry = load()
    series = entry.digest.series
    return Summary(entry.run, levels(series), load, entry.ancestry, first_nan(series), is_accepted)


def _find(folder: Path) -> tuple[list[Path], list[Path]]:
    """The history's files below the folder, and the log folders below it."""
    remedy = "Give a history that `nemo-rl suite` wrote, a run's logger.log_dir, or a folder of those."
    if not folder.is_dir():
        raise UserError(f"{folder}: it is not a folder.\n  {remedy}")
    records, log_dirs = set(history.files(folder.resolve())), []
    for below, folders, files in folder.resolve().walk():
        records.update(below / name for name in files if name.endswith(history.SUFFIX))
        if is_log_folder(files + folders):
            log_dirs.append(below)
        folders[:] = [name for name in folders if not name.startswith(".")]
    if not records and not log_dirs:
        raise UserError(f"{folder}: it holds no history, and there is no metrics.jsonl below it.\n  {remedy}")
    return sorted(records), sorted(log_dirs)
