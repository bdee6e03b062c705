"""The arguments that every command with a recipe takes."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from nemo_rl.config import Config
from nemo_rl.config.recipe import load_recipe
from nemo_rl.distributed.network import restrict_connections
from nemo_rl.planning.plan import Plan, make_plan

logger = logging.getLogger(__name__)

ConfigOption = Annotated[
    str, typer.Option("--config", help="A path, a path under examples/configs/, or a shipped recipe's name.")
]
Overrides = Annotated[list[str] | None, typer.Argument(help="Such as grpo.seed=1.", show_default=False)]


@contextmanager
def planned_recipe(name: str, overrides: Sequence[str], trains: bool = True) -> Iterator[tuple[Config, Plan]]:
    """Problems that are found inside get the recipe's file and line too."""
    recipe = load_recipe(name, overrides)
    if recipe.inert_keys:
        logger.info("These keys have no effect here (docs/config.md says why): %s.", ", ".join(recipe.inert_keys))
    with recipe.locating():
        restrict_connections(recipe.config.cluster)
        yield recipe.config, make_plan(recipe.config, trains)
