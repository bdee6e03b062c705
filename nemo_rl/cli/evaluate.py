import logging
from pathlib import Path
from typing import Annotated

import typer

from nemo_rl.cli.options import ConfigOption, Overrides, online_section, planned_recipe
from nemo_rl.tracking.phases import phase

logger = logging.getLogger(__name__)

_CHECKPOINT = "Score this step, or this run's newest, and not policy.model_name. It can be repeated."
# These may name data sets, or a pass@k, that this eval does not have.
_TRAINING_ONLY = ("checkpointing.metric_name", "{}.stop_at_validation_metric", "{}.stop_at_validation_threshold")


def evaluate(
    config: ConfigOption,
    overrides: Overrides = None,
    checkpoint: Annotated[list[Path] | None, typer.Option(help=_CHECKPOINT)] = None,
    best: Annotated[bool, typer.Option("--best", help="Take each run's best step, and not its newest.")] = False,
    base: Annotated[bool, typer.Option("--base", help="Compare with the weights that the recipe starts from.")] = False,
    k: Annotated[int | None, typer.Option("-k", min=1, help="Responses for each prompt.")] = None,
) -> None:
    """Score a model or checkpoints on the recipe's validation data, side by side, with the engines alone."""
    section = online_section(config, overrides or (), "Score its checkpoint with a GRPO recipe and --checkpoint.")
    overrides = [*(overrides or ()), *([f"{section}.val_num_generations_per_prompt={k}"] if k else ())]
    overrides += [f"{key.format(section)}=null" for key in _TRAINING_ONLY]
    with planned_recipe(config, overrides, trains=False) as (settings, plan):
        with phase("importing torch and Ray"):
            from nemo_rl.algorithms.eval_models import eval_models
            from nemo_rl.algorithms.eval_table import eval_table
            from nemo_rl.algorithms.evaluation import evaluate as score

        models = eval_models(settings, [path.expanduser() for path in checkpoint or ()], base, best)
        scores, folder = score(settings, plan, models)
    for line in eval_table(scores, settings.online.val_num_generations_per_prompt):
        logger.info("%s", line)
    logger.info("The scores and responses are in %s.", folder)
