"""Loading a recipe: inherit, override, resolve, validate."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.config.conflicts import find_conflicts
from nemo_rl.config.files import read_recipe
from nemo_rl.config.interpolation import resolve
from nemo_rl.config.overrides import PLACE, apply_overrides
from nemo_rl.config.paths import find_recipe
from nemo_rl.config.problems import Origin, Problem, RecipeError, is_within
from nemo_rl.config.schema import Config, default_values, is_inert
from nemo_rl.config.tree import Tree, merged, walk
from nemo_rl.config.validation import validate


@dataclass(frozen=True)
class Recipe:
    config: Config
    origins: dict[str, Origin]

    @property
    def inert_keys(self) -> list[str]:
        """The keys that were set and cannot change a result."""
        return [key for key in self.origins if is_inert(key)]

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Gives file and line to the problems that later stages find."""
        try:
            yield
        except RecipeError as error:
            raise RecipeError(error.problems, self.origins) from None


def load_config(recipe: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Raises `UserError` with every mistake at once."""
    return load_recipe(recipe, overrides).config


def load_recipe(recipe: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    path = find_recipe(str(recipe))
    tree = read_recipe(path)
    bad_overrides = dict(apply_overrides(tree, overrides))
    origins = tree.origins | {problem.key: origin for problem, origin in bad_overrides.items()}
    origins[""] = Origin(str(path))

    config, invalid = _validate_the_rest(tree)
    problems = [*bad_overrides, *invalid]
    for conflict in find_conflicts(config) if config else ():
        # A key that was set aside holds its default, so a conflict with it may not be real.
        keys = (conflict.key, *conflict.involves)
        if not any(is_within(key, bad.key) or is_within(bad.key, key) for key in keys for bad in invalid):
            problems.append(conflict)
    if problems or config is None:
        order = {key: index for index, key in enumerate(sorted(origins, key=lambda key: origins[key].place == PLACE))}
        raise RecipeError(sorted(problems, key=lambda problem: order.get(problem.key, len(order))), origins)
    return Recipe(config, origins)


def _validate_the_rest(tree: Tree) -> tuple[Config | None, list[Problem]]:
    """Sets bad keys aside and tries again, so that one mistake hides no other."""
    found: dict[str, Problem] = {}
    while True:
        config, problems = _try(tree)
        # A default that follows a bad key fails too, and mends once that key is gone.
        written = {problem.key: problem for problem in reversed(problems) if problem.key in tree.origins}
        if not written:
            return config, list((found | {p.key: p for p in reversed(problems) if p.key not in found}).values())
        found = written | found
        for key in reversed(list(tree.origins)):
            if key in written:
                tree.remove(key)


def _try(tree: Tree) -> tuple[Config | None, list[Problem]]:
    unset = [key for key, value in walk(tree.values) if value == "???"]
    problems = [Problem(key, "This key has no value yet.", f"Set it, or pass {key}=...") for key in unset]
    try:
        values, unresolved = resolve(merged(default_values(), tree.values))
        problems += unresolved
        config = validate(values)
    except RecipeError as error:
        return None, problems + error.problems
    return None if problems else config, problems
