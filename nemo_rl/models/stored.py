"""A checkpoint on disk: which file holds each tensor, checked against the table before anything starts."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.models.fp8 import SCALE, scale_shape
from nemo_rl.models.hub import fetch
from nemo_rl.models.model import Model
from nemo_rl.models.table import HEAD

_INDEX = "model.safetensors.index.json"
_PLAIN_TYPES = ("BF16", "F16", "F32")


def find_tensors(model_name: str, model: Model, mtp_layers: int = 0) -> dict[str, Path]:
    folder = fetch(model_name, "policy.model_name", ["model*.safetensors", _INDEX])
    files, shapes, in_fp8 = {}, {}, []
    for path in _files(folder):
        try:
            with safe_open(path, "numpy") as file:
                for name in file.offset_keys():
                    tensor = file.get_slice(name)
                    if tensor.get_dtype() == "F8_E4M3":
                        in_fp8.append(name)
                    elif tensor.get_dtype() not in _PLAIN_TYPES:
                        raise _error(f"{name} is stored as {tensor.get_dtype()}.", "Use a bfloat16 or FP8 checkpoint.")
                    files[name], shapes[name] = path, tuple(tensor.get_shape())
        except (SafetensorError, OSError) as error:
            raise _error(f"{path} cannot be read: {error}.", "Download or copy it again.") from None

    expected = {weight.name: weight.shape for weight in model.table}
    scales = {name + SCALE: scale_shape(shapes[name]) for name in in_fp8}
    expected |= scales
    needed = [weight.name for weight in model.weights_with_mtp(mtp_layers)]
    needed = [name for name in needed if not (name == HEAD and model.lora and model.lora.unties)]
    remedy = "Check that config.json and policy.hf_config_overrides describe these weights."
    if missing := [name for name in (*needed, *scales) if name not in files]:
        raise _error(f"The checkpoint lacks {_some(missing)}.", remedy)
    used = [name for name in files if not _is_left_out(name, model)]
    if unknown := [name for name in used if name not in expected]:
        raise _error(f"The checkpoint holds {_some(unknown)}, which the model has no place for.", remedy)
    if wrong := [f"{name} as {shapes[name]}, not {expected[name]}" for name in used if shapes[name] != expected[name]]:
        raise _error(f"The checkpoint holds {_some(wrong)}.", remedy)
    return {name: files[name] for name in used}


def _files(folder: Path) -> Iterable[Path]:
    if (folder / _INDEX).exists():
        try:
            return {folder / name for name in json.loads((folder / _INDEX).read_bytes())["weight_map"].values()}
        except (ValueError, KeyError):
            raise _error(f"{folder / _INDEX} is damaged.", "Download or copy it again.") from None
    if files := sorted(folder.glob("model*.safetensors")):
        return files
    raise _error(f"{folder} holds no model.safetensors.", "For random weights, set policy.random_init to true.")


def _is_left_out(name: str, model: Model) -> bool:
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    beyond_the_cut = model.cut_short and layer is not None and int(layer[1]) >= model.architecture.num_layers
    return beyond_the_cut or name.endswith("rotary_emb.inv_freq")  # old checkpoints store what the config implies


def _some(items: list[str]) -> str:
    return "; ".join(items[:3]) + (f" and {len(items) - 3} more" if len(items) > 3 else "")


def _error(cause: str, remedy: str) -> RecipeError:
    return refuse("policy.model_name", cause, remedy)
