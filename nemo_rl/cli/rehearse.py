import logging
import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from nemo_rl.cli.options import ConfigOption, Overrides, planned_recipe
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.distributed.network import restrict_connections
from nemo_rl.errors import UserError
from nemo_rl.tracking.phases import phase

logger = logging.getLogger(__name__)

# The miniature has random weights of its own, so a branch's parent need not exist.
_NO_PARENT = "checkpointing={resume_from:null,resume_from_best:false,resume_optimizer:true,resume_data_position:true}"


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
    """Run a miniature of a recipe: train it, save, resume and export."""
    if offline:
        os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.pop("RAY_ADDRESS", None)
    with planned_recipe(config, [*(overrides or ()), _NO_PARENT], use_published_sizes=True) as (settings, plan):
        settings = settings.changed({"cluster.in_process": True}) if in_process else settings
        if settings.cluster.in_process and device == "cuda":
            raise UserError("One process runs only on the CPU.\n  Leave out --device cuda, or --in-process.")
        restrict_connections(ClusterConfig())
        with phase("importing torch and Ray"):
            from nemo_rl.checking.rehearsal.run import rehearse as run

        logger.info("\n%s", run(settings, plan, offline, keep, on_gpus=device == "cuda"))
