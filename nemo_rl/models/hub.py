"""A model's files, from a folder or the Hugging Face Hub."""

import sys
from pathlib import Path

from nemo_rl.config.paths import locate
from nemo_rl.config.problems import Problem, RecipeError
from nemo_rl.errors import closest
from nemo_rl.models.saved import find_saved


class Unavailable(RecipeError):
    """The files are not here, though they may be where the job will run."""


def may_be_on_the_hub(name: str) -> bool:
    return name.count("/") <= 1 and not name.startswith((".", "/", "~"))


def fetch(name: str, key: str, patterns: list[str]) -> Path:
    """The folder that holds the files, or a checkpoint's config and tokenizer. `key` is the key that gave `name`."""
    if "config.json" in patterns and (saved := find_saved(name, key)):
        return saved.model_files
    if (folder := locate(name)).is_dir():
        return folder.resolve()
    if not may_be_on_the_hub(name) or locate(name).exists():
        remedy = "Give the folder that holds config.json, a checkpoint, or a Hub name."
        raise Unavailable([Problem(key, f"There is no folder {name}.", remedy)])

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the client raises its own errors and those of whichever HTTP library it uses
        cause = f"{name} is not a folder, and the Hub did not give it: {str(error).strip().splitlines()[0]}"
        remedy = "Check the name and the network; a gated model needs HF_TOKEN."
        raise Unavailable([Problem(key, cause, _similar_folder(name) + remedy)]) from None


def _similar_folder(name: str) -> str:
    """An earlier run's folder, such as results/sft, has the form of a Hub name."""
    path = Path(name)
    near = closest(path.name, [own.name for own in path.parent.glob("*/")], cutoff=0.7)
    return f"Did you mean the folder {path.with_name(near[0])}? " if near else ""
