import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)


def export(
    checkpoint: Annotated[Path, typer.Argument(help="A step_N folder, or a checkpoint_dir for its newest.")],
    output: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    best: Annotated[bool, typer.Option("--best", help="Take the run's best step, by its metric_name.")] = False,
    merged: Annotated[bool, typer.Option("--merged", help="Add an adapter to its base, and write the whole.")] = False,
    lossy: Annotated[bool, typer.Option("--lossy", help="Merge even if rounding loses much of the adapter.")] = False,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write only PEFT's files, for the original base.")] = False,
    base: Annotated[str | None, typer.Option(help="Where an adapter's base is, if it has moved.")] = None,
    model_family: Annotated[str | None, typer.Option(help="The run's policy.model_family, if it had one.")] = None,
    fp8: Annotated[bool, typer.Option("--fp8", help="Write matrices in e4m3, in blocks of 128 x 128.")] = False,
    quantised: Annotated[bool, typer.Option("--quantised", help="Keep an adapter's base in FP8 or INT4.")] = False,
    file_mb: Annotated[int, typer.Option(min=1, help="Each safetensors file's size, and so the memory used.")] = 2048,
) -> None:
    """Write the trained model as Hugging Face files, and an adapter as PEFT's."""
    from nemo_rl.checkpointing import export as writers
    from nemo_rl.checkpointing.store import find_checkpoint

    found = replace(find_checkpoint(checkpoint, best), model_family=model_family)
    is_adapter = found.lora() is not None
    if not is_adapter and (merged or adapter or base or quantised):
        remedy = "Leave out --merged, --adapter, --quantised and --base."
        raise UserError(f"{found.folder} holds a whole model, and no adapter.\n  {remedy}")
    if adapter and (merged or fp8):
        raise UserError("--adapter writes no base, so there is nothing to merge or quantise.\n  Leave out one option.")
    if quantised and (adapter or merged or fp8):
        raise UserError("--quantised writes the base as the run held it.\n  Leave out --adapter, --merged and --fp8.")
    if lossy and not merged:
        raise UserError("--lossy is about merging an adapter.\n  Add --merged, or leave it out.")
    if adapter:
        writers.export_adapter(found, output, base)
    elif is_adapter and not merged:
        writers.export_as_trained(found, output, file_mb << 20, fp8, base, quantised)
    else:
        writers.export(found, output, file_mb << 20, fp8, base, lossy)
    logger.info("Exported %s to %s.", found.folder, output)
