"""The arguments that every command with a recipe takes."""

import logging
from typing import Annotated

import typer

from nemo_rl.config.recipe import Recipe, load_recipe

logger = logging.getLogger(__name__)

ConfigOption = Annotated[
    str, typer.Option("--config", help="A path, a path under examples/configs/, or a shipped recipe's name.")
]
Overrides = Annotated[list[str] | None, typer.Argument(help="Such as grpo.seed=1.", show_default=False)]


def open_recipe(name: str, overrides: list[str] | None) -> Recipe:
    recipe = load_recipe(name, overrides or ())
    if recipe.inert_keys:
        logger.info("These keys have no effect here (docs/config.md says why): %s.", ", ".join(recipe.inert_keys))
    return recipe
