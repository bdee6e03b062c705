"""The arguments that every command with a recipe takes."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated

import typer

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checking.functions import FunctionReport
from nemo_rl.checking.verdict import Verdict, judge
from nemo_rl.config import Config
from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.config.recipe import read_despite_mistakes
from nemo_rl.distributed.network import NO_REPORTING, restrict_connections
from nemo_rl.planning.hardware import GPUS, Gpu, gpu_here, gpu_problems
from nemo_rl.planning.plan import Plan

logger = logging.getLogger(__name__)

ConfigOption = Annotated[
    str, typer.Option("--config", help="A path, a path under examples/configs/, or a shipped recipe's name.")
]
Overrides = Annotated[list[str] | None, typer.Argument(help="Such as grpo.seed=1.", show_default=False)]
MultirunOption = Annotated[bool, typer.Option("--multirun", "-m", help="Sweep overrides such as a=1,2.")]


def checked_recipe(
    name: str, overrides: Sequence[str], trains: bool = True, use_published_sizes: bool = False, gpu: Gpu | None = None
) -> Verdict:
    """Runs the checks of `nemo-rl check`, and raises their errors."""
    os.environ.update(NO_REPORTING)
    card = gpu or gpu_here() or replace(GPUS["H100"], name="assumed H100")
    verdict = judge(Subject(name, overrides, trains, use_published_sizes), card)
    if gpu and (recipe := verdict.diagnosis.recipe):
        verdict.add_problems(FunctionReport(list(gpu_problems(recipe.config, gpu))))
    found = verdict.diagnosis
    if found.errors or found.unavailable:
        raise RecipeError([*found.errors, *filter(None, [found.unavailable])], found.origins)
    return verdict


@contextmanager
def planned_recipe(
    name: str,
    overrides: Sequence[str],
    trains: bool = True,
    use_published_sizes: bool = False,
    gpu: Gpu | None = None,
    saves_here: bool = True,
) -> Iterator[tuple[Config, Plan]]:
    """Checks a recipe and logs its warnings. Problems that are raised inside get the recipe's file and line too."""
    verdict = checked_recipe(name, overrides, trains, use_published_sizes, gpu)
    if verdict.resources and not saves_here:  # this machine's disk is not the job's
        for warning in verdict.resources.disk_warnings():
            verdict.warnings.remove(warning)
    found = verdict.diagnosis
    assert found.recipe and found.plan
    if found.recipe.inert:
        logger.info("These keys have no effect here (docs/migrating.md says why): %s.", ", ".join(found.recipe.inert))
    for warning in verdict.warnings:
        logger.warning("%s", RecipeError([warning], found.origins))
    with found.recipe.locating():
        restrict_connections(found.recipe.config.cluster)
        yield found.recipe.config, found.plan


def online_section(name: str, overrides: Sequence[str], remedy: str) -> str:
    """The section of the recipe's algorithm, for a command that needs engines or rewards."""
    recipe = read_despite_mistakes(name, overrides)
    with recipe.locating():
        if recipe.config.offline:
            raise refuse(recipe.config.algorithm, "This recipe has no engines and no rewards.", remedy)
    return recipe.config.algorithm
