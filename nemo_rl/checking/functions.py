"""A recipe's rewards, steps and tools, imported and checked as a run would."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path

from nemo_rl.agents.functions import check_agent
from nemo_rl.config.problems import Problem, RecipeError, is_within
from nemo_rl.config.recipe import Recipe
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.data.gym import check_task
from nemo_rl.environments.functions import ImportFailed, check_step, checked_import
from nemo_rl.environments.rewards import Reward


@dataclass
class FunctionReport:
    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)

    @contextmanager
    def noting(self) -> Iterator[None]:
        """A missing package is only a warning, since a laptop need not have what the cluster has."""
        try:
            yield
        except RecipeError as error:
            if isinstance(error, ImportFailed) and error.missing_package:
                cause = f"It imports {error.missing_package}, which this machine lacks, so it was not checked."
                self.warnings.append(Problem(error.problems[0].key, cause, "Make sure that the job's nodes have it."))
            else:
                self.errors += error.problems


def check_functions(recipe: Recipe) -> FunctionReport:
    """Leaves out an environment whose keys have a mistake, and a function whose file is missing."""
    report = FunctionReport()
    config = recipe.config
    mistakes = [problem.key for problem in recipe.problems]
    with redirect_stdout(sys.stderr):  # a module may print, and --json owns the output
        for name in filter(config.env.__contains__, config.data.environments):
            if not any(is_within(key, f"env.{name}") for key in mistakes):
                _check_environment(name, config.env[name], report)
        if not any(is_within(key, "data") or is_within(key, "env") for key in mistakes):
            for key, source in config.data.sources_in_use(trains=True):
                with report.noting():
                    check_task(config, source, key)
    return report


def _check_environment(name: str, env: EnvConfig, report: FunctionReport) -> None:
    for key, entry in env.reward_entries().items():
        if _is_here(entry.function):
            with report.noting():
                Reward.checked(f"env.{name}.{key}", entry)
    if env.step and _is_here(env.step):
        with report.noting():
            check_step(name, env)
    if env.function and _is_here(env.function):
        with report.noting():
            check_agent(name, env)
    if env.command:
        try:
            check_agent(name, env)
        except RecipeError as error:  # as with a package
            report.warnings += [replace(p, remedy="Make sure that the job's nodes have it.") for p in error.problems]
    if all(map(_is_here, env.tools)):
        with report.noting():
            _check_tools(name, env)


def _check_tools(name: str, env: EnvConfig) -> None:
    for index, path in enumerate(env.tools):
        checked_import(f"env.{name}.tools.{index}", path)
    if not all(path.startswith("nemo_rl.") for path in env.tools):  # describing tools takes transformers, and seconds
        from nemo_rl.environments.tools import Toolbox

        Toolbox(name, env)


def _is_here(path: str) -> bool:
    return ".py:" not in path or Path(path.rpartition(":")[0]).expanduser().is_file()
