"""An error in a user's code, as text that can cross processes and be printed."""

import os
import sysconfig
import textwrap
import traceback
from bdb import BdbQuit
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.errors import RunError, UserError
from nemo_rl.tracking.terminal import printable

_LONGEST_SUMMARY, _LONGEST_LINE, _MOST_LINES = 500, 2000, 60
_LIBRARIES = (
    "<",
    *map(sysconfig.get_path, ("stdlib", "purelib")),
    *(str(Path(__file__).parents[1] / name) for name in ("rollout", "agents")),
)
_CALLING_FILES = ("calls.py", "functions.py", "interfaces.py", "values.py", "trl_rewards.py", "verl_rewards.py")
_CALLERS = {str(Path(__file__).with_name(name)) for name in _CALLING_FILES}


class ServiceBusy(ConnectionError):
    """A service cannot answer now, and may do so later."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


@dataclass(eq=False)
class CallFailed(Exception):
    """A failed call of the user's code. It carries only text, since the user's exception may not survive pickling."""

    summary: str
    kind: str = ""  # the exception's type, and where it was raised
    traceback: str = ""
    retry_after: float | None = None  # in seconds, if a service was busy

    def __str__(self) -> str:
        return self.summary

    @classmethod
    def of(cls, error: BaseException) -> "CallFailed":
        if isinstance(error, BdbQuit):  # the user quit the debugger, and does not want the call tried again
            os.environ["PYTHONBREAKPOINT"] = "0"  # calls that are already queued would stop again
            raise KeyboardInterrupt
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [f for f in report.stack if f.filename not in _CALLERS and "importlib" not in f.filename]
        # A library that raised is in the traceback. The summary names the user's own line, which called it.
        frames = [frame for frame in report.stack if not frame.filename.startswith(_LIBRARIES)] or report.stack
        place = printable(f" ({frames[-1].filename}:{frames[-1].lineno})") if frames else ""
        lines = printable("".join(report.format())).splitlines() if frames else []
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = ["..."]
        message = printable(f"{type(error).__name__}: {report}").replace("\n", " ")
        return cls(
            _shortened(message, _LONGEST_SUMMARY) + place,
            type(error).__name__ + place,
            "\n".join(_shortened(line, _LONGEST_LINE) for line in lines),
            error.retry_after if isinstance(error, ServiceBusy) else None,
        )


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Wraps a call of the function that the recipe names under `key`, so that its failure ends the run cleanly."""
    try:
        yield
    except (CallFailed, RunError, UserError):
        raise
    except Exception as error:
        raise RunError(f"{key} raised {CallFailed.of(error)}\n  To debug it, see docs/extending.md.") from error


def _shortened(line: str, most: int) -> str:
    """Cuts between words, since part of a secret would not be recognised and hidden."""
    return line if len(line) <= most else textwrap.shorten(line, most, break_on_hyphens=False, break_long_words=False)
