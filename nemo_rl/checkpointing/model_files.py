"""What a checkpoint keeps of its model besides tensors: the config, the tokenizer and the sampling settings."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nemo_rl.checkpointing.checkpoint import Checkpoint, DamagedCheckpoint, lora_to_json
from nemo_rl.checkpointing.classifier import padding_token
from nemo_rl.models.model import Model

_CHECKSUMS = "checksums.json"
_REMEDY = "Copy that file from another step of the same run, or use another step."


def write_model_files(
    draft: Checkpoint, model: Model, precision: str, tokenizer: Any, stop_tokens: Sequence[int]
) -> None:
    tokenizer.save_pretrained(draft.model_files)
    config: dict[str, Any] = model.hf_config | {"dtype": precision}
    if model.architecture.score_head:
        config["pad_token_id"] = padding_token(tokenizer, stop_tokens)
        _set_padding(draft.model_files / "tokenizer_config.json", tokenizer, config["pad_token_id"])
    (draft.model_files / "config.json").write_text(json.dumps(config, indent=2))
    sampling = model.generation_config | {"eos_token_id": stop_tokens}
    (draft.model_files / "generation_config.json").write_text(json.dumps(sampling, indent=2))
    if model.lora:
        (draft.folder / "adapter.json").write_text(json.dumps(lora_to_json(model.lora), indent=2))
    checksums = {str(file.relative_to(draft.folder)): _checksum(file) for file in _files(draft)}
    (draft.folder / _CHECKSUMS).write_text(json.dumps(checksums, indent=2))


def _set_padding(file: Path, tokenizer: Any, token: int | None) -> None:
    """Padding goes on the right, where it changes no position and no recurrent state."""
    padding = {"pad_token": None if token is None else tokenizer.convert_ids_to_tokens(token), "padding_side": "right"}
    file.write_text(json.dumps(json.loads(file.read_bytes()) | padding, indent=2))


def check_model_files(checkpoint: Checkpoint) -> None:
    """Verifies the files' checksums. Format 1 has none, so its JSON files only have to parse."""
    file = checkpoint.folder / _CHECKSUMS
    try:
        if not file.exists():
            for file in (path for path in _files(checkpoint) if path.suffix == ".json"):
                json.loads(file.read_bytes())
            return
        for name, checksum in dict(json.loads(file.read_bytes())).items():
            if _checksum(file := checkpoint.folder / name) != checksum:
                raise DamagedCheckpoint(f"{file} has changed since it was saved.\n  {_REMEDY}")
    except (OSError, ValueError, TypeError) as error:
        raise DamagedCheckpoint(f"{file} cannot be read ({error}).\n  {_REMEDY}") from None


def _files(checkpoint: Checkpoint) -> list[Path]:
    paths = [*checkpoint.model_files.rglob("*"), checkpoint.folder / "adapter.json"]
    return sorted(path for path in paths if path.is_file())


def _checksum(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
