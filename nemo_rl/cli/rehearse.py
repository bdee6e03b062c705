import logging
import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from nemo_rl.cli.options import ConfigOption, Overrides, planned_recipe
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.distributed.network import restrict_connections
from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)


def rehearse(
    overrides: Overrides = None,
    config: ConfigOption = "grpo_math_1B",
    offline: Annotated[
        bool, typer.Option("--offline", help="Use a built-in tokenizer and generated data in place of downloads.")
    ] = False,
    device: Annotated[
        Literal["cpu", "cuda"], typer.Option(help="cuda: this machine's GPUs, with the real engine, kernels and NCCL.")
    ] = "cpu",
    in_process: Annotated[bool, typer.Option("--in-process", help="Use one process, for breakpoint().")] = False,
    keep: Annotated[Path | None, typer.Option(help="A new folder for the logs, checkpoints and export.")] = None,
) -> None:
    """Run a miniature of a recipe: generate, train, refit, save, resume and export."""
    if offline:
        os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.pop("RAY_ADDRESS", None)
    with planned_recipe(config, overrides or (), use_published_sizes=True) as (settings, plan):
        settings = settings.changed({"cluster.in_process": True}) if in_process else settings
        if settings.cluster.in_process and device == "cuda":
            raise UserError("One process runs only on the CPU.\n  Leave out --device cuda, or --in-process.")
        restrict_connections(ClusterConfig())
        from nemo_rl.checking.rehearsal.run import rehearse as run  # torch comes with it

        logger.info("\n%s", run(settings, plan, offline, keep, on_gpus=device == "cuda"))
