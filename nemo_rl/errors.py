"""The two ways in which a command fails. Both reach the user as a message, with no traceback."""

import difflib
from collections.abc import Iterable, Sequence


class UserError(Exception):
    """The user's input is wrong: exit status 2."""


class RunError(Exception):
    """The run failed: exit status 1."""


class WorkerLost(RunError):
    """A worker died or hung. Unlike a wrong result, that need not happen again in a new process."""


def closest(name: str, known: Iterable[str], cutoff: float = 0.6) -> list[str]:
    """The known name that a mistyped one most likely means, if any."""
    return difflib.get_close_matches(name, known, n=1, cutoff=cutoff)


def did_you_mean(meant: list[str], otherwise: str) -> str:
    return f"Did you mean {meant[0]}?" if meant else otherwise


def first_of(items: Sequence[object], most: int = 1) -> str:
    return "; ".join(map(str, items[:most])) + (f" and {len(items) - most} more" if len(items) > most else "")
