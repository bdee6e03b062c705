"""Exporting a checkpoint as Hugging Face or PEFT files."""

import json
import logging
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from nemo_rl.checkpointing.adapted import AdaptedWeights
from nemo_rl.checkpointing.changes import model_without_recipe
from nemo_rl.checkpointing.checkpoint import OPTIMIZER_STATE, Checkpoint, DamagedCheckpoint
from nemo_rl.checkpointing.classifier import has_own_class, with_class
from nemo_rl.checkpointing.merging import AdapterBase, share_kept
from nemo_rl.checkpointing.model_files import check_model_files
from nemo_rl.checkpointing.output import Tensors, new_folder, write_safetensors
from nemo_rl.checkpointing.peft import write_adapter
from nemo_rl.checkpointing.quantised_export import Held, as_held, in_fp8, stored_tensors
from nemo_rl.checkpointing.tensors import StoredTensors
from nemo_rl.errors import UserError
from nemo_rl.models.families import NESTED
from nemo_rl.models.locations import exported
from nemo_rl.models.model import Model
from nemo_rl.models.quantised import Quantisation
from nemo_rl.models.saved import base_for_peft
from nemo_rl.models.table import EMBEDDING, HEAD, SCORE_HEAD

logger = logging.getLogger(__name__)

_ENOUGH_KEPT = 0.9  # the share of an adapter's change that must survive a merge


def export(
    checkpoint: Checkpoint,
    target: Path,
    file_bytes: int,
    fp8: bool = False,
    base: str | None = None,
    lossy: bool = False,
) -> None:
    """Writes a whole model. An adapter is merged into `base`, or into the model that it was trained on."""
    stored, model = _open(checkpoint)
    quantisation = in_fp8(model) if fp8 else None
    with new_folder(target) as draft:
        if model.lora:
            origin = AdapterBase(checkpoint, base)
            adapted = origin.open(model, stored)
            if not lossy and (kept := share_kept(adapted, fp8, origin.merged_modules(model))) < _ENOUGH_KEPT:
                precision = "FP8" if fp8 else str(adapted.dtype).removeprefix("torch.")
                raise UserError(
                    f"Only {kept:.0%} of the adapter's change would survive rounding to {precision}.\n"
                    "  Leave out --merged, and the export has all of it. With --lossy it is merged as it is."
                )
            tensors = _merged(adapted, model.lora.targets)
        else:
            tensors = _trained(checkpoint, stored, model)
        _write_model(checkpoint, draft, model, tensors, file_bytes, quantisation)


def export_adapter(checkpoint: Checkpoint, target: Path, base: str | None = None) -> None:
    """Writes the whole adapter as PEFT's files for the original base."""
    stored, model = _open(checkpoint)
    origin = AdapterBase(checkpoint, base)
    name = origin.name
    assert model.lora
    with new_folder(target) as draft:
        _write_adapter(checkpoint, draft, model, stored, base_for_peft(name, model.lora) or name)
        if model.architecture.score_head:
            with_class(model.hf_config, draft)
            logger.info("Load its base with num_labels=1 and pad_token_id=%s.", model.hf_config.get("pad_token_id"))
    if form := origin.base_precision:
        logger.info("It was trained on %s in %s, and gives other results on a base in another form.", name, form)


def export_as_trained(
    checkpoint: Checkpoint,
    target: Path,
    file_bytes: int,
    fp8: bool = False,
    base: str | None = None,
    quantised: bool = False,
) -> None:
    """Writes an adapter as the run's engines held it, along with their base if that was not the original one.

    A quantised base is written as its dequantised values, or with `quantised` in its own form.
    """
    stored, model = _open(checkpoint)
    origin = AdapterBase(checkpoint, base)
    assert model.lora
    merged = origin.merged_modules(model)
    if fp8 and (form := origin.base_precision):
        raise UserError(f"The base is in {form}, and --fp8 would quantise it again.\n  Use --quantised, or neither.")
    quantisation = in_fp8(model, but=merged) if fp8 else None
    needs_a_class = model.architecture.score_head and not has_own_class(model.hf_config)
    is_another_base = merged or fp8 or quantised or origin.overrides or origin.is_random or needs_a_class
    if not is_another_base and base_for_peft(origin.name, model.lora) and not origin.was_quantised(model):
        return export_adapter(checkpoint, target, base)
    rest = model.lora.targets - merged
    with new_folder(target) as draft:
        adapted = origin.open(model, stored)
        kept = as_held(adapted.base.model, merged) if quantised else None
        tensors = _merged(adapted, merged, kept)
        _write_model(checkpoint, draft / "base" if rest else draft, model, tensors, file_bytes, kept or quantisation)
        if rest:
            model = replace(model.without_vision_tower(), lora=replace(model.lora, targets=rest))
            _write_adapter(checkpoint, draft / "adapter", model, stored, str(target.resolve() / "base"))
    if rest:
        logger.info("The trained model is %s with %s on top of it.", target / "base", target / "adapter")


def _open(checkpoint: Checkpoint) -> tuple[StoredTensors, Model]:
    check_model_files(checkpoint)
    return StoredTensors(checkpoint.tensors), model_without_recipe(checkpoint)


def _write_model(
    checkpoint: Checkpoint,
    folder: Path,
    model: Model,
    tensors: Held,
    file_bytes: int,
    quantisation: Quantisation | None,
) -> None:
    config = {name: value for name, value in checkpoint.hf_config().items() if name != NESTED}
    _copy_model_files(checkpoint, folder)
    if model.architecture.score_head:
        config = with_class(config, folder)
        served = {weight.name for weight in model.weights}  # an MTP layer predicts tokens, and is of no use here
        tensors = (named for named in tensors if named[0] in served)
    if quantisation:
        config["quantization_config"] = quantisation.hf_config(model.table)
    names = write_safetensors(folder, _stacked(stored_tensors(tensors, model, quantisation), model), file_bytes)
    if config.get("num_nextn_predict_layers") and not any(".eh_proj." in name for name in names):
        config["num_nextn_predict_layers"] = 0
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _write_adapter(checkpoint: Checkpoint, folder: Path, model: Model, stored: StoredTensors, base_name: str) -> None:
    _copy_model_files(checkpoint, folder)
    write_adapter(folder, model, lambda factor: stored.read(factor.name), base_name)


def _copy_model_files(checkpoint: Checkpoint, folder: Path) -> None:
    """Copies no file modes, and no config.json, with which transformers would take an adapter for a model."""
    for file in checkpoint.model_files.rglob("*"):
        if file.is_file() and file.name != "config.json":
            (copy := folder / file.relative_to(checkpoint.model_files)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    folder.mkdir(exist_ok=True)


def _trained(checkpoint: Checkpoint, stored: StoredTensors, model: Model) -> Tensors:
    names = sorted(name for name in stored.blocks if not name.startswith(OPTIMIZER_STATE))
    held = {name: tuple(stored.blocks[name][0].shape) for name in names}
    shapes = {weight.name: weight.shape for weight in model.table}
    if odd := [name for name in (*held, *(w.name for w in model.weights)) if held.get(name) != shapes.get(name)]:
        raise DamagedCheckpoint(
            f"{checkpoint.model_files}/config.json and the stored tensors disagree on {odd[0]}.\n"
            "  Copy that file from another step of the same run, or use another step."
        )
    return ((name, stored.read(_source_of(name, HEAD in held))) for name in names)


def _merged(adapted: AdaptedWeights, modules: frozenset[str], kept: Quantisation | None = None) -> Held:
    """The base's tensors, with the adapters of `modules` merged in. Those that `kept` covers stay quantised."""
    model, files = adapted.base.model, adapted.base.files
    weights = {weight.name: weight for weight in model.table}
    served = {weight.name for weight in model.weights}
    for name in sorted(served | (weights.keys() - {HEAD}) & set(files or ())):
        weight = weights[_source_of(name, HEAD in served)]
        if name == SCORE_HEAD:  # trained whole, beside the factors
            yield name, adapted.read_factor(weight)
        elif kept and kept.covers(weight):
            yield name, adapted.base.held(weight)
        else:
            yield name, (adapted.merged(weight) if weight.module in modules else adapted.frozen(weight)).cpu()


def _source_of(name: str, has_head: bool) -> str:
    """The tensor to export under `name`. An MTP layer's untrained copies of the embedding and head are replaced."""
    if name.endswith(".shared_head.head.weight"):
        return HEAD if has_head else EMBEDDING
    return EMBEDDING if name.endswith(".embed_tokens.weight") else name


def _stacked(tensors: Tensors, model: Model) -> Tensors:
    """Joins the weights that Hugging Face stores as one tensor, and yields that tensor after the last of them."""
    locations = {weight.name: exported(weight, model.architecture) for weight in model.table}
    missing = Counter(location.name for location in locations.values())
    stacks: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if not (location := locations.get(name)) or not location.index:
            yield model.architecture.names.published(name), tensor
            continue
        if location.name not in stacks:
            stacks[location.name] = tensor.new_empty(location.shape)
        stacks[location.name][location.index] = tensor.T if location.transposed else tensor
        missing[location.name] -= 1
        if not missing[location.name]:
            yield location.name, stacks.pop(location.name)
