"""The nightly history: a folder with one small file for each run, which outlives the run's logs.

`Entry` and the models in it are the stored format. Files are written atomically, so collectors may run at once.
"""

import gzip
import math
import re
import sys
import zlib
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Literal

import xxhash
from pydantic import AwareDatetime, BaseModel, field_validator

from nemo_rl.errors import UserError
from nemo_rl.files import write_whole
from nemo_rl.tracking.digest import Digest, config_hash, read_digest, shortened
from nemo_rl.tracking.stored import parse_line

FORMAT_VERSION = 1
SUFFIX = ".run.json.gz"
NEVER_STARTED = "It never started, or was killed."  # how the `error` of a run without a verdict begins
UNCOMMITTED = " (with uncommitted changes)"  # how a `subject` may end
ABBREVIATED = 10  # characters of a commit
_MAX_BYTES = 16 << 20  # unpacked; `write` writes well under 2 MiB
_REMEDY = "Remove that file, and collect its run again if the logs are still there."

# "failed": a check failed. "unfinished": it crashed, stopped short or never started. "unchecked": it has no checks.
# "running" is never stored: it is a log folder whose run is going on, or paused.
RunOutcome = Literal["passed", "failed", "unfinished", "unchecked", "running"]


class Check(BaseModel, extra="forbid"):
    expression: str
    value: float | str | None = None  # what was measured, or why nothing could be
    passed: bool

    @field_validator("value")
    @classmethod
    def _json_has_no_nan(cls, value: float | str | None) -> float | str | None:
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value


class Run(BaseModel, extra="forbid"):
    """`recipe`, `suite` and `started` name a run: recording it again replaces the first record."""

    recipe: str
    suite: str = ""
    started: AwareDatetime
    night: date | None = None  # the dashboard's column; by default the day of `started`
    commit: str = ""
    subject: str = ""  # the commit's subject line
    config_hash: str = ""  # by default, that of the recipe in the log folder
    status: RunOutcome
    checks: list[Check] = []
    error: str = ""  # the run's first error
    gpu_hours: float = 0
    log_dir: str = ""  # filled in by `entry_of`

    @property
    def day(self) -> date:
        return self.night or self.started.date()

    @property
    def when(self) -> tuple[date, datetime]:
        return self.day, self.started

    @property
    def is_whole(self) -> bool:
        return self.status not in ("unfinished", "running")


class Ancestry(BaseModel):
    """Where a run's commit stood in its clone. A commit sorts after its ancestors by (`committed`, `depth`)."""

    committed: int  # the newest committer date of it and its ancestors, in seconds
    depth: int  # how many commits those are
    lacks: str = ""  # the recent commits of the clone's branches that are not among them: abbreviated, between spaces

    @field_validator("lacks")
    @classmethod
    def _one_copy_for_a_suite(cls, lacks: str) -> str:
        return sys.intern(lacks)


class Entry(BaseModel):
    format_version: int
    run: Run
    digest: Digest
    ancestry: Ancestry | None = None


def entry_of(run: Run, log_dir: Path, ancestry: Ancestry | None = None) -> Entry:
    """`log_dir` is the run's `logger.log_dir`. It need not exist, as a run may never have started."""
    digest = read_digest(log_dir)
    hashed = run.config_hash or (config_hash(digest.settings) if digest.settings else "")
    run = run.model_copy(update={"config_hash": hashed, "error": shortened(run.error), "log_dir": str(log_dir)})
    return Entry(format_version=FORMAT_VERSION, run=run, digest=digest, ancestry=ancestry)


def path_of(history: Path, run: Run) -> Path:
    """The run's file, which exists once the run is recorded."""
    folder = re.sub(r"^\.|[^\w.+-]", "_", run.recipe, flags=re.ASCII)[:120] or "_"
    started = run.started.astimezone(UTC)
    name = xxhash.xxh32_hexdigest(ascii((run.recipe, run.suite, started.isoformat())).encode())
    return history / folder / f"{started:%Y%m%dT%H%M%SZ}-{name}{SUFFIX}"


def write(history: Path, entry: Entry) -> Path:
    path = path_of(history, entry.run)
    _write(history, path, gzip.compress(entry.model_dump_json().encode(), compresslevel=6, mtime=0))
    return path


def accept(history: Path, run: Run) -> None:
    """Makes the run's metrics the new baseline. The mark is a separate file, which survives collecting again."""
    _write(history, path_of(history, run).with_suffix(".accepted"), b"")


def is_accepted(path: Path) -> bool:
    return path.with_suffix(".accepted").exists()


def _write(history: Path, path: Path, content: bytes) -> None:
    try:
        write_whole(path, content)
    except OSError as error:
        raise UserError(f"{history}: it cannot be written.\n  {error}.\n  Make room, or name another folder.") from None


def files(history: Path) -> list[Path]:
    """The runs' files by recipe, oldest first. A folder that is not a history has none."""
    return sorted(history.glob(f"*/*{SUFFIX}"))


def load(path: Path) -> Entry:
    try:
        with gzip.open(path) as file:
            text = file.read(_MAX_BYTES)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path}: it cannot be read.\n  {error}.\n  {_REMEDY}") from None
    return parse_line(Entry, text, str(path), FORMAT_VERSION, _REMEDY)
