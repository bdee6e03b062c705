import logging
from pathlib import Path
from typing import Annotated

import typer

from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)


def export(
    checkpoint: Annotated[Path, typer.Argument(help="A step_N folder, or a checkpoint_dir for its newest.")],
    output: Annotated[Path, typer.Argument(help="A new folder.")],
    merged: Annotated[bool, typer.Option("--merged", help="Add an adapter to its base, and write the whole.")] = False,
    base: Annotated[str | None, typer.Option(help="Where an adapter's base is, if it has moved.")] = None,
    fp8: Annotated[bool, typer.Option("--fp8", help="Write matrices in e4m3, in blocks of 128 x 128.")] = False,
    file_mb: Annotated[
        int, typer.Option(min=1, help="The size of a safetensors file, and so of the memory used.")
    ] = 2048,
) -> None:
    """Write a checkpoint as Hugging Face files, or an adapter as PEFT's."""
    from nemo_rl.checkpointing import export as writers
    from nemo_rl.checkpointing.store import find_checkpoint

    found = find_checkpoint(checkpoint)
    is_adapter = found.lora() is not None
    if not is_adapter and (merged or base):
        raise UserError(f"{found.folder} holds a whole model, and no adapter.\n  Leave out --merged and --base.")
    if is_adapter and fp8 and not merged:
        raise UserError(f"{found.folder} holds an adapter, and only a whole model can be FP8.\n  Add --merged.")
    if is_adapter and not merged:
        writers.export_adapter(found, output, base)
    else:
        writers.export(found, output, file_mb << 20, fp8, base)
    logger.info("Exported %s to %s.", found.folder, output)
