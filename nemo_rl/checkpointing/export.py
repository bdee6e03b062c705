"""A checkpoint as Hugging Face or PEFT files. One output file is in memory at a time."""

import json
import logging
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl.checkpointing.base import Base
from nemo_rl.checkpointing.changes import stored_model
from nemo_rl.checkpointing.checkpoint import OPTIMIZER_STATE, Checkpoint
from nemo_rl.checkpointing.fp8 import dequantise, quantise
from nemo_rl.checkpointing.peft import write_adapter
from nemo_rl.checkpointing.tensors import StoredTensors
from nemo_rl.checkpointing.whole import Adapted, check_witness, witness_of
from nemo_rl.errors import UserError
from nemo_rl.models.fp8 import SCALE, can_be_fp8, quantization_config
from nemo_rl.models.model import Model
from nemo_rl.models.places import exported
from nemo_rl.models.stored import find_tensors
from nemo_rl.models.table import EMBEDDING, HEAD
from nemo_rl.models.targets import has_interleaved_experts

logger = logging.getLogger(__name__)

_ENOUGH_KEPT = 0.9  # a base lies on its precision's grid, and a small change rounds back to it
Tensors = Iterable[tuple[str, Tensor]]


def export(checkpoint: Checkpoint, target: Path, file_bytes: int, fp8: bool = False, base: str | None = None) -> None:
    """A whole model. An adapter is merged into `base`, or into the model that it was trained on."""
    stored, config = StoredTensors(checkpoint.tensors), checkpoint.hf_config()
    model = stored_model(checkpoint, "transformers")
    if fp8 and has_interleaved_experts(model.served_outline):
        raise UserError("Neither transformers nor vLLM reads gpt-oss in FP8.\n  Leave out --fp8.")
    with _new_folder(target) as draft:
        shutil.copytree(checkpoint.model_files, draft, dirs_exist_ok=True)
        tensors = _merged(checkpoint, model, stored, base, fp8) if model.lora else _trained(stored)
        if fp8:
            matrices = {weight.name: weight.module for weight in model.table if can_be_fp8(weight)}
            config["quantization_config"] = quantization_config(model.table, frozenset(matrices.values()))
            tensors = _in_fp8(tensors, set(matrices))
        names = _write_files(draft, _in_their_places(tensors, model), file_bytes)
        if config.get("num_nextn_predict_layers") and not any(".eh_proj." in name for name in names):
            config["num_nextn_predict_layers"] = 0
        (draft / "config.json").write_text(json.dumps(config, indent=2))


def export_adapter(checkpoint: Checkpoint, target: Path, base: str | None = None) -> None:
    stored, model = StoredTensors(checkpoint.tensors), stored_model(checkpoint, "transformers")
    with _new_folder(target) as draft:
        base = base or checkpoint.base_name()
        write_adapter(draft, model, lambda factor: stored.read(factor.name), base)


@contextmanager
def _new_folder(target: Path) -> Iterator[Path]:
    """It appears only once it is whole."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not empty.\n  Name a new folder.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f"tmp_{target.name}_") as scratch:
        (draft := Path(scratch) / "model").mkdir()
        yield draft
        for file in draft.glob("*.safetensors"):  # safetensors makes its files private
            shutil.copymode(next(draft.glob("*config.json")), file)
        draft.replace(target)


def _trained(stored: StoredTensors) -> Tensors:
    names = sorted(name for name in stored.blocks if not name.startswith(OPTIMIZER_STATE))
    return ((name, stored.read(_current(name, HEAD in names))) for name in names)


def _merged(checkpoint: Checkpoint, model: Model, stored: StoredTensors, base_name: str | None, fp8: bool) -> Tensors:
    settings = checkpoint.settings()
    policy, is_random = settings["policy"], settings["policy"]["random_init"] and not base_name
    model = replace(model, cut_short="num_hidden_layers" in (policy["hf_config_overrides"] or {}))
    files = None if is_random else find_tensors(base_name or checkpoint.base_name(), model)
    on_gpu = is_random and settings["cluster"]["gpus_per_node"] and torch.cuda.is_available()
    base = Base(model, files, settings["grpo"]["seed"], torch.device("cuda" if on_gpu else "cpu"))
    check_witness(stored, base.read(witness_of(model))[0])

    adapted = Adapted(base, lambda factor: stored.read(factor.name), getattr(torch, policy["precision"]))
    weights, served = {weight.name: weight for weight in model.table}, {weight.name for weight in model.weights}
    kept = whole = 0.0
    for name in sorted(served | (weights.keys() - {HEAD}) & set(files or ())):
        weight = weights[_current(name, HEAD in served)]
        tensor, change = adapted.parts(weight)
        if change is not None:
            pair = [tensor, (change + tensor).to(tensor.dtype)]
            before, after = (dequantise(*quantise(own)) if fp8 and can_be_fp8(weight) else own.float() for own in pair)
            kept, whole = kept + float(((after - before) * change).sum()), whole + float(change.square().sum())
            tensor = pair[1]
        yield name, tensor.cpu()
    if kept < _ENOUGH_KEPT * whole:
        message = "Only %.0f%% of the adapter's change survives rounding to %s. An export without --merged has it all."
        logger.warning(message, 100 * kept / whole, "FP8" if fp8 else policy["precision"])


def _current(name: str, has_head: bool) -> str:
    """An MTP layer's copies of the embedding and the head were carried, while the model's own were trained."""
    if name.endswith(".shared_head.head.weight"):
        return HEAD if has_head else EMBEDDING
    return EMBEDDING if name.endswith(".embed_tokens.weight") else name


def _in_fp8(tensors: Tensors, matrices: set[str]) -> Tensors:
    for name, tensor in tensors:
        yield from zip((name, name + SCALE), quantise(tensor), strict=True) if name in matrices else [(name, tensor)]


def _in_their_places(tensors: Tensors, model: Model) -> Tensors:
    """A tensor that holds several weights goes out with the last of them."""
    places = {weight.name: exported(weight, model.architecture) for weight in model.table}
    missing, wholes = Counter(place.name for place in places.values()), dict[str, Tensor]()
    for name, tensor in tensors:
        if not (place := places.get(name)) or not place.index:
            yield name, tensor
            continue
        if place.name not in wholes:
            wholes[place.name] = tensor.new_empty(place.shape)
        wholes[place.name][place.index] = tensor.T if place.transposed else tensor
        missing[place.name] -= 1
        if not missing[place.name]:
            yield place.name, wholes.pop(place.name)


def _write_files(folder: Path, tensors: Tensors, file_bytes: int) -> list[str]:
    files, total = list[list[str]](), 0
    held: dict[str, Tensor] = {}

    def flush() -> None:
        save_file(held, folder / str(len(files)), {"format": "pt"})
        files.append(list(held))
        held.clear()

    room = file_bytes
    for name, tensor in tensors:
        if held and tensor.nbytes > room and not name.endswith(SCALE):  # some loaders want scales beside their matrix
            flush()
            room = file_bytes
        held[name], room, total = tensor, room - tensor.nbytes, total + tensor.nbytes
    flush()

    weight_map: dict[str, str] = {}
    for index, names in enumerate(files):
        file = (folder / str(index)).rename(folder / f"model-{index + 1:05d}-of-{len(files):05d}.safetensors")
        weight_map |= dict.fromkeys(names, file.name)
    listing = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2))
    return list(weight_map)
