"""Mistakes in a recipe, and their messages."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from nemo_rl.config.secrets import concealed
from nemo_rl.errors import UserError

Change = Mapping[str, Any]  # new values by key; `...` removes one


@dataclass(frozen=True)
class Problem:
    key: str
    cause: str
    remedy: str
    involves: tuple[str, ...] = ()  # the other keys of a conflict
    fixes: tuple[Change, ...] = field(default=(), compare=False)  # changes to try, the likeliest first
    verified: tuple[str, ...] = ()  # overrides that were tried and fixed it

    def reworded(self, words: Callable[[str], str]) -> "Problem":
        """The problem with `words` applied to its keys and its sentences."""
        fixes = tuple({words(key): value for key, value in fix.items()} for fix in self.fixes)
        problem = replace(self, key=words(self.key), involves=tuple(map(words, self.involves)), fixes=fixes)
        return replace(problem, cause=words(self.cause), remedy=words(self.remedy))


@dataclass(frozen=True)
class Origin:
    """Where a key was written, and its value as it stood there."""

    place: str
    text: str | None = None
    layer: int = 0  # higher for a later file, and highest for the command line


def is_within(key: str, section: str) -> bool:
    return key == section or key.startswith(section + ".")


class RecipeError(UserError):
    """Code that finds a problem names the key; `Recipe.locating` adds the file and line."""

    def __init__(self, problems: Iterable[Problem], origins: Mapping[str, Origin] | None = None) -> None:
        self.problems = list(problems)
        self.origins = origins or {}

    def __str__(self) -> str:
        return concealed("\n\n".join(map(self._paragraph, self.problems)))

    def _paragraph(self, problem: Problem) -> str:
        fix = f"\n  Verified fix: {shlex.join(problem.verified)}" if problem.verified else ""
        return f"{self.heading(problem)}\n  {problem.cause}\n  {problem.remedy}{fix}"

    def heading(self, problem: Problem) -> str:
        keys = (problem.key, *problem.involves)
        key = next((key for key in keys if key in self.origins), None)
        if key is None:
            return f"{self.origins[''].place}: {problem.key}" if "" in self.origins else problem.key
        origin = self.origins[key]
        return f"{origin.place}: {key}" + ("" if origin.text is None else f" = {origin.text}")


def refuse(key: str, cause: str, remedy: str) -> RecipeError:
    return RecipeError([Problem(key, cause, remedy)])


@contextmanager
def rewording(reworded: Callable[[Problem], Problem]) -> Iterator[None]:
    """Rewords the problems that are raised inside."""
    try:
        yield
    except RecipeError as error:
        raise type(error)(map(reworded, error.problems)) from None
