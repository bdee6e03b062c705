import logging
from pathlib import Path
from typing import Annotated

import typer

logger = logging.getLogger(__name__)


def export(
    checkpoint: Annotated[Path, typer.Argument(help="A step_N folder, or a checkpoint_dir for its newest.")],
    output: Annotated[Path, typer.Argument(help="A new folder.")],
    file_mb: Annotated[
        int, typer.Option(min=1, help="The size of a safetensors file, and so of the memory used.")
    ] = 2048,
) -> None:
    """Write a checkpoint as Hugging Face files, which transformers and vLLM load."""
    from nemo_rl.checkpointing.export import export as write
    from nemo_rl.checkpointing.store import find_checkpoint

    found = find_checkpoint(checkpoint)
    write(found, output, file_mb << 20)
    logger.info("Exported %s to %s.", found.folder, output)
