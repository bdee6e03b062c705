import logging
from pathlib import Path
from typing import Annotated

import typer

from nemo_rl.cli.options import ConfigOption, Overrides, planned_recipe

logger = logging.getLogger(__name__)


def evaluate(
    config: ConfigOption,
    overrides: Overrides = None,
    checkpoint: Annotated[Path | None, typer.Option(help="Score this, and not policy.model_name's weights.")] = None,
    k: Annotated[int | None, typer.Option("-k", min=1, help="Responses for each prompt.")] = None,
) -> None:
    """Score a model or a checkpoint on the recipe's validation data, with the engines alone."""
    overrides = [*(overrides or ()), *([f"grpo.val_num_generations_per_prompt={k}"] if k else ())]
    with planned_recipe(config, overrides, trains=False) as (settings, plan):
        from nemo_rl.algorithms.evaluation import evaluate as score
        from nemo_rl.checkpointing.store import find_checkpoint

        scores, folder = score(settings, plan, find_checkpoint(checkpoint) if checkpoint else None)
    for name, value in scores.items():
        logger.info("%-18s %.4g", name, value)
    if "accuracy" not in scores:
        logger.info("There is no accuracy or pass@k: that takes rewards of 0 or 1, or a named reward `correct`.")
    logger.info("The responses are in %s.", folder)
