"""Which matrices `peft.base_precision` holds quantised: those that a checkpoint stores so, or else the projections."""

from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from nemo_rl.config.paths import locate
from nemo_rl.config.problems import Problem, RecipeError, refuse
from nemo_rl.errors import first_of
from nemo_rl.models.architecture import Architecture
from nemo_rl.models.blocks import weight_table
from nemo_rl.models.fp8 import SCALE, can_be_fp8
from nemo_rl.models.hub import FLOAT_TYPES, fetch, open_weights, read_json, tensor_files
from nemo_rl.models.locations import GROUP, INT4, MXFP4, stored
from nemo_rl.models.lora import Lora
from nemo_rl.models.published import PUBLISHED_FORMS
from nemo_rl.models.quantised import Form, Quantisation
from nemo_rl.models.saved import BASE_PRECISION, find_saved
from nemo_rl.models.table import Role, Weight

_METHODS: dict[str, Form] = {"fp8": "fp8", "compressed-tensors": "int4", "mxfp4": "mxfp4"}
_ENCODINGS: dict[str, Form] = {INT4: "int4", MXFP4: "mxfp4"}


def read_quantisation(form: Form, name: str | None, model: Architecture, lora: Lora | None) -> Quantisation:
    """`name` is the model that the weights come from, or None for random ones. `lora` is the adapter to train."""
    if name and (saved := find_saved(name)):
        held = next((stage.base_precision for stage in saved.lineage() if stage.base_precision), None)
        _refuse_other_form(form, held, f"{name} holds an adapter for a base in")
        if not saved.lora:
            return _on_load(form, model, name)
        inherited = read_quantisation(form, saved.base_name, model, saved.lora)
        if (held or inherited.is_published) and not saved.has_adapter(lora):
            cause = f"The adapter in {name} would be merged into its {form} base, which would be quantised again."
            remedy = "Go on with that adapter by using the same policy.megatron_cfg.peft, or set this key to null."
            raise RecipeError([Problem(BASE_PRECISION, cause, remedy, fixes=({BASE_PRECISION: None},))])
        return inherited
    config = _config_of(name) if name else {}
    if not (name and (settings := config.get("quantization_config"))):
        return _on_load(form, model, name)
    _refuse_other_form(form, _METHODS.get(settings.get("quant_method")), f"{name} is stored in")
    files = {} if locate(name).is_file() else tensor_files(name)
    weights = [w for w in _matrices(model) if stored_form(w, model, files)] if files else _usual(form, model)
    if others := [weight.name for weight in weights if not _is_linear(weight)]:
        cause = f"{name} stores {first_of(others, 3)} in {form}, and only the layers' projections can be held so."
        raise refuse(BASE_PRECISION, cause, "Set it to null, and the weights are dequantised as they load.")
    return _of(weights, form, True, _int4_scale_dtype(files, config) if form == "int4" else "bfloat16")


def published_quantisation(form: Form, name: str, model: Architecture) -> Quantisation:
    """For a model whose sizes ship with the package, without looking it up."""
    _refuse_other_form(form, PUBLISHED_FORMS.get(name), f"{name} is stored in")
    return _of(_usual(form, model), form, True) if name in PUBLISHED_FORMS else _on_load(form, model, name)


def stored_form(weight: Weight, model: Architecture, names: Container[str]) -> Form | None:
    """The form of a weight in a checkpoint that holds `names`."""
    if not (location := stored(weight, model, names)):
        return None
    return "fp8" if location.name + SCALE in names else _ENCODINGS.get(location.encoding)


def _on_load(form: Form, model: Architecture, name: str | None) -> Quantisation:
    if form == "mxfp4" and name:
        cause = f"{name} is not stored in MXFP4, and only int4, nf4 and fp8 are made as a model loads."
        raise RecipeError([Problem(BASE_PRECISION, cause, "Set it to int4.", fixes=({BASE_PRECISION: "int4"},))])
    # The indexer stays as it is: it is small, and a slight error changes which keys it selects.
    weights = [w for w in _matrices(model) if can_be_fp8(w) and ".indexer." not in w.name]
    weights = _usual(form, model) if form == "mxfp4" else weights
    multiple = {"fp8": 1, "nf4": 2}.get(form, GROUP)
    uneven = {weight.unit for weight in weights if weight.shape[1] % multiple}
    return _of([weight for weight in weights if weight.unit not in uneven], form, False)


def _usual(form: Form, model: Architecture) -> list[Weight]:
    """What GLM, DeepSeek, Kimi and gpt-oss are published with. In 4 bits, that is only the routed experts."""
    return [w for w in _matrices(model) if can_be_fp8(w) and (form == "fp8" or w.expert is not None)]


def _of(weights: Sequence[Weight], form: Form, is_published: bool, scale_dtype: str = "bfloat16") -> Quantisation:
    if not weights:
        raise refuse(BASE_PRECISION, f"No matrix of this model would be held in {form}.", "Set it to null.")
    return Quantisation(form, frozenset(weight.module for weight in weights), is_published, scale_dtype)


def _int4_scale_dtype(files: dict[str, Path], config: dict[str, Any]) -> str:
    """Until the weights are downloaded, it is taken to be the model's own type."""
    dtype = config.get("dtype") or config.get("torch_dtype")
    if (name := next((name for name in files if name.endswith(".weight_scale")), None)) and files[name].exists():
        with open_weights(files[name]) as file:
            dtype = FLOAT_TYPES.get(file.get_slice(name).get_dtype())
    return str(dtype) if dtype in FLOAT_TYPES.values() else "bfloat16"


def _matrices(model: Architecture) -> list[Weight]:
    return [w for w in weight_table(model, every_expert=False) if len(w.shape) == 2 and w.role is not Role.CARRIED]


def _is_linear(weight: Weight) -> bool:
    return weight.layer is not None and (weight.is_projection or weight.parameter == "mlp.shared_expert_gate.weight")


def _config_of(name: str) -> dict[str, Any]:
    """A multimodal model has the keys of its quantisation either at the top or with its text model."""
    path = locate(name)
    config = read_json(path if path.is_file() else fetch(name, "policy.model_name", ["config.json"]) / "config.json")
    return (config.get("text_config") or {}) | {key: value for key, value in config.items() if value}


def _refuse_other_form(form: Form, stored_as: str | None, what: str) -> None:
    if stored_as not in (None, form):
        cause = f"{what} {stored_as}, and {form} would quantise it a second time."
        remedy = f"Set it to {stored_as}, or start from the model's bfloat16 weights."
        fix = {BASE_PRECISION: stored_as}
        with_engine = [fix | {"policy.generation.vllm_cfg.precision": "fp8"}] * (stored_as == "fp8")
        raise RecipeError([Problem(BASE_PRECISION, cause, remedy, fixes=(fix, *with_engine))])
