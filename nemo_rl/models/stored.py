"""A checkpoint on disk: which file holds each tensor, checked against the table before anything starts."""

import re
from dataclasses import replace
from pathlib import Path

from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.errors import first_of
from nemo_rl.models.base_precision import read_quantisation, stored_form
from nemo_rl.models.fp8 import SCALE, scale_shape
from nemo_rl.models.hub import FLOAT_TYPES, fetch_weights, open_weights, weight_files
from nemo_rl.models.locations import QUANTISATIONS, Location, stored
from nemo_rl.models.model import Model
from nemo_rl.models.quantised import Quantisation
from nemo_rl.models.saved import BASE_PRECISION, AdapterFiles, SavedModel, find_saved
from nemo_rl.models.table import HEAD, SCORE_HEAD, Role

_INTEGER_TYPES = {"packed": ("I32",), "shape": ("I32", "I64"), "blocks": ("U8",), "scales": ("U8",)}  # by ending
_NOT_OF_THE_TEXT_MODEL = re.compile(r"(model\.)?(visual|mtp|vision_tower|mm_projector|multi_modal_projector)\.")
_CHECK_THE_CONFIG = "Check that config.json and policy.hf_config_overrides describe these weights."
_Shapes = dict[str, tuple[int, ...]]


def find_tensors(model_name: str, model: Model, mtp_layers: int = 0, may_go_on: bool = True) -> dict[str, Path]:
    """An adapter's checkpoint is merged into its base, unless `model` has the same adapter and `may_go_on` with it."""
    if not (saved := find_saved(model_name)):
        return _in_safetensors(model_name, model, mtp_layers)
    shapes = {name: shape for name, shape in saved.shapes().items() if not _is_left_out(name, model)}
    if saved.lora:
        return _with_base(saved, shapes, model, mtp_layers, not (may_go_on and saved.has_adapter(model.lora)))
    locations = {w.name: Location(w.name, w.shape) if w.name in shapes else None for w in model.table}
    _check(model, mtp_layers, locations, shapes, {})
    return dict.fromkeys(shapes, saved.index)


def _with_base(saved: SavedModel, shapes: _Shapes, model: Model, mtp_layers: int, is_merged: bool) -> AdapterFiles:
    assert saved.lora
    saved.lineage()  # refuses a cycle
    held = saved.lora.factors(model.weights)
    held += [weight for weight in model.weights if weight.name == SCORE_HEAD and not model.has_new_head]
    if wrong := [weight.name for weight in held if shapes.get(weight.name) != weight.shape]:
        raise _error(
            f"The adapter in {saved.folder} does not fit the model in {first_of(wrong, 3)}.", _CHECK_THE_CONFIG
        )
    is_cut = model.cut_short or "policy.hf_config_overrides.num_hidden_layers" in saved.settings
    name, form = saved.base_name, saved.base_precision
    try:
        quantisation = read_quantisation(form, name, model.architecture, saved.lora) if form else None
        as_trained = replace(model, lora=saved.lora, cut_short=is_cut, has_new_head=True)
        as_trained = replace(as_trained, quantisation=quantisation or model.quantisation)
        base = find_tensors(name, as_trained, mtp_layers) if name else None
    except RecipeError as error:
        problem = error.problems[0]
        cause = f"{saved.folder} holds an adapter, and its base cannot be read. {problem.cause}"
        raise _error(cause, f"{problem.remedy} A relative path starts from the folder that you run in.") from None
    return AdapterFiles(saved, base, quantisation, [weight.name for weight in held], is_merged)


def _in_safetensors(model_name: str, model: Model, mtp_layers: int) -> dict[str, Path]:
    if not (paths := weight_files(folder := fetch_weights(model_name))):
        raise _error(f"{folder} holds no model.safetensors.", "For random weights, set policy.random_init to true.")
    files, shapes, dtypes = {}, {}, {}
    for path in paths:
        with open_weights(path) as file:
            for name in (name for name in file.offset_keys() if not _is_left_out(name, model)):
                tensor = file.get_slice(name)
                files[name], shapes[name], dtypes[name] = path, tuple(tensor.get_shape()), tensor.get_dtype()
                if dtypes[name] not in ("F8_E4M3", *_INTEGER_TYPES.get(name.rpartition("_")[2], FLOAT_TYPES)):
                    raise _error(f"{name} is stored as {dtypes[name]}.", f"Use bfloat16, {QUANTISATIONS}.")
    in_fp8 = [name for name, dtype in dtypes.items() if dtype == "F8_E4M3"]

    locations = {weight.name: stored(weight, model.architecture, files) for weight in model.table}
    _check(model, mtp_layers, locations, shapes, {name + SCALE: scale_shape(shapes[name]) for name in in_fp8})
    if stacked := [name for name in in_fp8 if len(shapes[name]) != 2]:
        raise _error(f"{stacked[0]} is in FP8, and only single matrices can be read so.", "Use a bfloat16 checkpoint.")
    if model.quantisation:
        _check_forms(model, model.quantisation, dtypes)
    return files


def _check(
    model: Model, mtp_layers: int, locations: dict[str, Location | None], shapes: _Shapes, scales: _Shapes
) -> None:
    expected = {name: shape for at in locations.values() if at for name, shape in at.tensors().items()} | scales
    needed = [weight.name for weight in model.weights_with_mtp(mtp_layers)]
    needed = [name for name in needed if not (name == HEAD and model.lora and model.lora.unties)]
    needed = [name for name in needed if not (name == SCORE_HEAD and model.has_new_head)]
    if missing := [name for name in needed if not locations[name]] + [name for name in expected if name not in shapes]:
        raise _error(f"The checkpoint lacks {first_of(missing, 3)}.", _CHECK_THE_CONFIG)
    if unknown := [name for name in shapes if name not in expected]:
        raise _error(f"The checkpoint holds {first_of(unknown, 3)}, which the model does not have.", _CHECK_THE_CONFIG)
    if wrong := [
        f"{name} as {shapes[name]}, not {expected[name]}" for name in shapes if shapes[name] != expected[name]
    ]:
        raise _error(f"The checkpoint holds {first_of(wrong, 3)}.", _CHECK_THE_CONFIG)


def _check_forms(model: Model, quantisation: Quantisation, dtypes: dict[str, str]) -> None:
    """config.json and each layer's first expert chose the forms. A tensor in another would be quantised unasked."""
    for weight in model.table:
        if weight.role is Role.CARRIED or not (location := stored(weight, model.architecture, dtypes)):
            continue
        expected = model.form_of(weight) if quantisation.is_published else None
        if (found := stored_form(weight, model.architecture, dtypes)) != expected:
            cause = f"{weight.name} is stored {f'in {found}' if found else 'unquantised'}, unlike the rest."
            raise refuse(BASE_PRECISION, cause, "Check quantization_config in config.json, or set this key to null.")
        if found == "int4" and (dtype := FLOAT_TYPES[dtypes[f"{location.name}_scale"]]) != quantisation.scale_dtype:
            cause = (
                f"{location.name}_scale is in {dtype}, and the scales were taken to be in {quantisation.scale_dtype}."
            )
            raise refuse(BASE_PRECISION, cause, "Run this again if they were only now downloaded, or set it to null.")


def _is_left_out(name: str, model: Model) -> bool:
    layer, shape = re.search(r"(?:model|backbone)\.layers\.(\d+)\.", name), model.architecture
    beyond = int(layer[1]) - shape.num_layers if layer else -1
    is_unread = beyond >= 0 and (model.cut_short or beyond < shape.unread_mtp_layers)
    is_implied = name.endswith("rotary_emb.inv_freq")  # old checkpoints store what the config says
    is_replaced = shape.score_head and name.endswith(HEAD)
    return is_unread or is_implied or is_replaced or bool(_NOT_OF_THE_TEXT_MODEL.match(name))


def _error(cause: str, remedy: str) -> RecipeError:
    return refuse("policy.model_name", cause, remedy)
