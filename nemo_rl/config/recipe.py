"""Loading a recipe: inherit, override, resolve, validate."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from nemo_rl.config.agents import choose_agent
from nemo_rl.config.algorithm import choose_algorithm
from nemo_rl.config.conflicts import find_conflicts
from nemo_rl.config.critic import critic_defaults
from nemo_rl.config.earlier_runs import with_steps_pinned
from nemo_rl.config.files import read_recipe
from nemo_rl.config.ineffective_settings import ineffective_settings
from nemo_rl.config.interpolation import resolve
from nemo_rl.config.overrides import PLACE, apply_overrides
from nemo_rl.config.paths import find_recipe
from nemo_rl.config.problems import Origin, Problem, RecipeError, is_within
from nemo_rl.config.scalars import text_problems
from nemo_rl.config.schema import Config
from nemo_rl.config.schema.keys import default_values, schema_keys, section_defaults
from nemo_rl.config.schema.section import NullMeans, mark_of, section_in
from nemo_rl.config.tree import Tree, merged, walk
from nemo_rl.config.unsupported_keys import UnsupportedKeys, remove_unsupported
from nemo_rl.config.validation import UNKNOWN, meant_keys, validate


@dataclass(frozen=True)
class Recipe:
    config: Config
    origins: dict[str, Origin]
    inert: dict[str, str]  # the keys that were set and cannot change a result, with the reasons
    problems: list[Problem]
    invalid_keys: list[str]  # keys with a problem, for which `config` has the default

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Adds the recipe's file and line to the problems that are raised inside."""
        try:
            yield
        except RecipeError as error:
            raise RecipeError(map(self._in_own_words, error.problems), self.origins) from None

    def without_consequences(self, problems: Iterable[Problem]) -> list[Problem]:
        """Leaves out the problems that may only be a consequence of an invalid key."""
        problems = map(self._in_own_words, problems)
        return [problem for problem in problems if not any(map(self.is_invalid, (problem.key, *problem.involves)))]

    def _in_own_words(self, problem: Problem) -> Problem:
        return problem.reworded(self.config.in_own_words)

    def is_invalid(self, key: str) -> bool:
        """Whether the key, a key inside it or a section around it is invalid."""
        return any(is_within(key, bad) or is_within(bad, key) for bad in self.invalid_keys)


def load_config(recipe: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Loads a recipe by path or name, with Hydra-style overrides. One `UserError` lists all of its mistakes."""
    return load_recipe(recipe, overrides).config


def load_recipe(name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    recipe = read_despite_mistakes(name, overrides)
    if recipe.problems:
        raise RecipeError(recipe.problems, recipe.origins)
    return recipe


def read_despite_mistakes(name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Returns the recipe with its problems, and raises only if they leave no config to go on with."""
    path = find_recipe(str(name))
    tree = read_recipe(path)
    bad_overrides = dict(apply_overrides(tree, overrides))
    choose_agent(tree)
    origins = tree.origins | {problem.key: origin for problem, origin in bad_overrides.items()}
    origins[""] = Origin(str(path))
    order = {key: index for index, key in enumerate(sorted(origins, key=lambda key: origins[key].place == PLACE))}

    def in_order(problems: Iterable[Problem]) -> list[Problem]:
        return sorted(problems, key=lambda problem: order.get(problem.key, len(order)))

    choice = choose_algorithm(tree)
    config, invalid, inert = _validate_without_bad_keys(tree, choice.algorithm)
    invalid += choice.problems
    inert |= choice.inert
    if config is None:
        raise RecipeError(in_order([*bad_overrides, *invalid]), origins)
    config = with_steps_pinned(config, tree)
    # A misspelt key leaves the one that was meant at its default too.
    invalid_keys = [key for problem in invalid for key in chain([problem.key], *problem.fixes)]
    recipe = Recipe(config, origins, {key: inert[key] for key in origins if key in inert}, [], invalid_keys)
    conflicts = recipe.without_consequences([*find_conflicts(config), *ineffective_settings(config, tree)])
    return replace(recipe, problems=in_order([*bad_overrides, *invalid, *conflicts]))


def _validate_without_bad_keys(tree: Tree, algorithm: str) -> tuple[Config | None, list[Problem], dict[str, str]]:
    """Removes the keys that fail and tries again, so that one mistake hides no other."""
    found: dict[str, Problem] = {}
    while True:
        config, problems, unsupported = _validate_once(tree, algorithm)
        # A default that follows a bad key fails too, and passes once that key is gone.
        written = {problem.key: problem for problem in reversed(problems) if problem.key in tree.origins}
        if not written:
            break
        found = written | found
        tree.remove(written)
    found |= {p.key: p for p in reversed([*unsupported.refused, *problems]) if p.key not in found}
    switched_off = [name for name in unsupported.switched_off if f"{name}.enabled" in tree.origins]
    for key, problem in list(found.items()):
        is_misspelt = problem.cause == UNKNOWN and meant_keys(key, sure=True)
        if not is_misspelt and any(key.startswith(f"{section}.") for section in switched_off):
            unsupported.inert[found.pop(key).key] = "its section is switched off"
    return config, list(found.values()), unsupported.inert


def _validate_once(tree: Tree, algorithm: str) -> tuple[Config | None, list[Problem], UnsupportedKeys]:
    unset = [key for key, value in walk(tree.values) if value == "???"]
    problems = [Problem(key, "This key has no value yet.", f"Set it, or pass {key}=...") for key in unset]
    unsupported = UnsupportedKeys()
    try:
        values, unresolved = resolve(_with_defaults(tree, algorithm))
        unsupported = remove_unsupported(values)
        dropped = [*unsupported.inert, *(problem.key for problem in unsupported.refused)]
        problems = [p for p in problems + unresolved if not any(is_within(p.key, key) for key in dropped)]
        problems += text_problems(values)
        config = validate(values)
    except RecipeError as error:
        return None, problems + error.problems, unsupported
    return None if problems else config, problems, unsupported


def _with_defaults(tree: Tree, algorithm: str) -> dict[str, Any]:
    defaults = default_values(algorithm) | ({"value": critic_defaults(tree)} if algorithm == "ppo" else {})
    values = Tree(merged(defaults, tree.values))
    for key, field in schema_keys().items():
        mark, section, name = mark_of(field, NullMeans), section_in(field.annotation), key.rpartition(".")[2]
        if mark and isinstance(holder := values.holder(key), dict) and holder[name] in (None, "None"):
            holder[name] = f"${{{mark.expression.replace('grpo.', algorithm + '.')}}}"
        elif section and section.is_optional and isinstance(holder := values.holder(key), dict):
            holder[name] = holder[name] or section_defaults(section) | {"enabled": False}
    return values.values
