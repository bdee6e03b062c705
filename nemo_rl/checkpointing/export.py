"""A checkpoint as Hugging Face files. One output file is in memory at a time."""

import json
import math
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from nemo_rl.checkpointing.checkpoint import OPTIMIZER_STATE, Checkpoint
from nemo_rl.checkpointing.tensors import StoredTensors
from nemo_rl.errors import UserError
from nemo_rl.models.table import EMBEDDING, HEAD


def export(checkpoint: Checkpoint, target: Path, file_bytes: int) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not empty.\n  Name a new folder.")
    stored, config = StoredTensors(checkpoint.tensors), checkpoint.hf_config()
    sizes = {
        name: math.prod(first.shape) * getattr(torch, first.dtype).itemsize
        for name in sorted(stored.blocks)
        if not name.startswith(OPTIMIZER_STATE)
        for first in stored.blocks[_current(name, stored)][:1]
    }
    files, room = list[list[str]](), 0
    for name, size in sizes.items():
        if size > room:
            files.append([])
            room = file_bytes
        files[-1].append(name)
        room -= size

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f"tmp_{target.name}_") as scratch:
        draft = Path(shutil.copytree(checkpoint.model_files, Path(scratch) / "model"))
        weight_map: dict[str, str] = {}
        for number, names in enumerate(files, start=1):
            file = f"model-{number:05d}-of-{len(files):05d}.safetensors"
            save_file({name: stored.read(_current(name, stored)) for name in names}, draft / file, {"format": "pt"})
            shutil.copymode(draft / "config.json", draft / file)  # safetensors makes its files private
            weight_map |= dict.fromkeys(names, file)
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (draft / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        if config.get("num_nextn_predict_layers") and not any(".eh_proj." in name for name in sizes):
            (draft / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 0}, indent=2))
        draft.replace(target)


def _current(name: str, stored: StoredTensors) -> str:
    """An MTP layer's copies of the embedding and the head were carried, while the model's own were trained."""
    if name.endswith(".shared_head.head.weight"):
        return HEAD if HEAD in stored.blocks else EMBEDDING
    return EMBEDDING if name.endswith(".embed_tokens.weight") else name
