"""A model's files, from a folder or the Hugging Face Hub."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from nemo_rl.config.paths import locate
from nemo_rl.config.problems import Problem, RecipeError, refuse
from nemo_rl.errors import closest
from nemo_rl.models.saved import find_saved

MAX_CONFIG_BYTES = 4 << 20
FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}  # by safetensors' names
_INDEX = "model.safetensors.index.json"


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


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"it is larger than {MAX_CONFIG_BYTES >> 20} MiB")
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise refuse("policy.model_name", f"{path} cannot be read: {error}.", "Name a Hugging Face model.") from None


def fetch_weights(name: str) -> Path:
    return fetch(name, "policy.model_name", ["model*.safetensors", _INDEX])


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder / name for name in set(_index(folder).values())) or sorted(folder.glob("model*.safetensors"))


def tensor_files(name: str) -> dict[str, Path]:
    """The file of each of a model's tensors. A model with an index is not downloaded for this."""
    folder = fetch(name, "policy.model_name", [_INDEX])
    files = {tensor: folder / file for tensor, file in _index(folder).items()}
    for path in () if files else weight_files(fetch_weights(name)):
        with open_weights(path) as file:
            files |= dict.fromkeys(file.keys(), path)
    return files


@contextmanager
def open_weights(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise refuse("policy.model_name", f"{path} cannot be read: {error}.", "Download or copy it again.") from None


def _index(folder: Path) -> dict[str, str]:
    """The file of each tensor, if the folder has an index."""
    try:
        return dict(json.loads((folder / _INDEX).read_bytes())["weight_map"]) if (folder / _INDEX).exists() else {}
    except (ValueError, KeyError, TypeError):
        raise refuse("policy.model_name", f"{folder / _INDEX} is damaged.", "Download or copy it again.") from None


def _similar_folder(name: str) -> str:
    """An earlier run's folder, such as results/sft, has the form of a Hub name."""
    path = Path(name)
    near = closest(path.name, [own.name for own in path.parent.glob("*/")], cutoff=0.7)
    return f"Did you mean the folder {path.with_name(near[0])}? " if near else ""
