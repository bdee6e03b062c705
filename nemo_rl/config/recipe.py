"""Loading a recipe: inherit, override, resolve, validate."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nemo_rl.config.conflicts import find_conflicts
from nemo_rl.config.files import read_recipe
from nemo_rl.config.intentions import passed_over
from nemo_rl.config.interpolation import resolve
from nemo_rl.config.overrides import PLACE, apply_overrides
from nemo_rl.config.paths import find_recipe
from nemo_rl.config.problems import Origin, Problem, RecipeError, is_within
from nemo_rl.config.scalars import text_problems
from nemo_rl.config.schema import Config, default_values, schema_keys, section_in
from nemo_rl.config.schema.section import NullMeans, mark_of
from nemo_rl.config.sifting import Sifted, sift
from nemo_rl.config.tree import Tree, merged, walk
from nemo_rl.config.validation import UNKNOWN, meant_keys, validate


@dataclass(frozen=True)
class Recipe:
    config: Config
    origins: dict[str, Origin]
    inert: dict[str, str]  # the keys that were set and cannot change a result, with the reasons
    problems: list[Problem]
    set_aside: list[str]  # keys with a problem, for which `config` has the default

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Gives file and line to the problems that later stages find."""
        try:
            yield
        except RecipeError as error:
            raise RecipeError(error.problems, self.origins) from None

    def real(self, problems: Iterable[Problem]) -> list[Problem]:
        """Less those that a key which was set aside may have caused."""
        return [problem for problem in problems if not any(map(self.doubts, (problem.key, *problem.involves)))]

    def doubts(self, key: str) -> bool:
        return any(is_within(key, bad) or is_within(bad, key) for bad in self.set_aside)


def load_config(recipe: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Raises `UserError` with every mistake at once."""
    return load_recipe(recipe, overrides).config


def load_recipe(name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    recipe = read_despite_mistakes(name, overrides)
    if recipe.problems:
        raise RecipeError(recipe.problems, recipe.origins)
    return recipe


def read_despite_mistakes(name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Raises only if the mistakes leave no config to go on with."""
    path = find_recipe(str(name))
    tree = read_recipe(path)
    bad_overrides = dict(apply_overrides(tree, overrides))
    origins = tree.origins | {problem.key: origin for problem, origin in bad_overrides.items()}
    origins[""] = Origin(str(path))
    order = {key: index for index, key in enumerate(sorted(origins, key=lambda key: origins[key].place == PLACE))}

    def in_order(problems: Iterable[Problem]) -> list[Problem]:
        return sorted(problems, key=lambda problem: order.get(problem.key, len(order)))

    config, invalid, inert = _validate_the_rest(tree)
    if config is None:
        raise RecipeError(in_order([*bad_overrides, *invalid]), origins)
    # A misspelt key leaves the one that was meant at its default too.
    set_aside = [key for problem in invalid for key in (problem.key, *(k for fix in problem.fixes for k in fix))]
    recipe = Recipe(config, origins, {key: inert[key] for key in origins if key in inert}, [], set_aside)
    conflicts = recipe.real([*find_conflicts(config), *passed_over(config, tree)])
    return replace(recipe, problems=in_order([*bad_overrides, *invalid, *conflicts]))


def _validate_the_rest(tree: Tree) -> tuple[Config | None, list[Problem], dict[str, str]]:
    """Sets bad keys aside and tries again, so that one mistake hides no other."""
    found: dict[str, Problem] = {}
    while True:
        config, problems, sifted = _try(tree)
        # A default that follows a bad key fails too, and mends once that key is gone.
        written = {problem.key: problem for problem in reversed(problems) if problem.key in tree.origins}
        if not written:
            break
        found = written | found
        tree.remove(*written)
    found |= {problem.key: problem for problem in reversed([*sifted.refused, *problems]) if problem.key not in found}
    switched_off = [section for section in sifted.switched_off if f"{section}.enabled" in tree.origins]
    for key, problem in list(found.items()):
        is_misspelt = problem.cause == UNKNOWN and meant_keys(key, sure=True)
        if not is_misspelt and any(key.startswith(f"{section}.") for section in switched_off):
            sifted.inert[found.pop(key).key] = "its section is switched off"
    return config, list(found.values()), sifted.inert


def _try(tree: Tree) -> tuple[Config | None, list[Problem], Sifted]:
    unset = [key for key, value in walk(tree.values) if value == "???"]
    problems = [Problem(key, "This key has no value yet.", f"Set it, or pass {key}=...") for key in unset]
    sifted = Sifted()
    try:
        values, unresolved = resolve(_with_defaults(tree))
        sifted = sift(values)
        dropped = [*sifted.inert, *(problem.key for problem in sifted.refused)]
        problems = [p for p in problems + unresolved if not any(is_within(p.key, key) for key in dropped)]
        problems += text_problems(values)
        config = validate(values)
    except RecipeError as error:
        return None, problems + error.problems, sifted
    return None if problems else config, problems, sifted


def _with_defaults(tree: Tree) -> dict[str, Any]:
    values = Tree(merged(default_values(), tree.values))
    for key, field in schema_keys().items():
        mark, section, name = mark_of(field, NullMeans), section_in(field.annotation), key.rpartition(".")[2]
        if mark and isinstance(holder := values.holder(key), dict) and holder[name] in (None, "None"):
            holder[name] = f"${{{mark.expression}}}"
        elif section and section.is_optional and isinstance(holder := values.holder(key), dict):
            holder[name] = holder[name] or default_values(section) | {"enabled": False}
    return values.values
