"""A job's log folders, one for each time that its nodes start: <job>-logs, <job>-1-logs and so on. Each may hold:

ray-driver.log, driver.pid  the command's output, and its process
end_time                    when the time limit ends
trainer.pid                 the process that saves upon SIGTERM
saved, finished             the run saved a checkpoint; it came to its end
again                       the run failed, and asks for another attempt
error                       the first thing that went wrong
lost                        the names of the nodes that died
status                      the nodes' exit status
"""

import re
import sys
from pathlib import Path

from nemo_rl.config.secrets import concealed

DRIVER_LOG = "ray-driver.log"


def attempts_of(folder: Path, job: str) -> list[Path]:
    return [path for _, path in _numbered(folder, job)]


def new_attempt(folder: Path, job: str) -> Path:
    number = max((number + 1 for number, _ in _numbered(folder, job)), default=0)
    attempt = folder.absolute() / (f"{job}-{number}-logs" if number else f"{job}-logs")
    attempt.mkdir(parents=True)
    return attempt


def _numbered(folder: Path, job: str) -> list[tuple[int, Path]]:
    matches = ((re.fullmatch(rf"{re.escape(job)}(?:-(\d+))?-logs", path.name), path) for path in folder.glob("*-logs"))
    return sorted((int(match[1] or 0), path) for match, path in matches if match)


def status_of(attempt: Path) -> int | None:
    return int((attempt / "status").read_text()) if (attempt / "status").exists() else None


class LogTail:
    """Prints what a file has gained, in whole lines, since a secret could otherwise be cut in two."""

    def __init__(self, path: Path) -> None:
        self._path, self._shown = path, 0

    def show(self, to_the_end: bool = False) -> None:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._shown)
            while (line := file.readline()).endswith(b"\n") or (line and to_the_end):
                sys.stdout.write(concealed(line.decode(errors="replace")))
                self._shown += len(line)
        sys.stdout.flush()
