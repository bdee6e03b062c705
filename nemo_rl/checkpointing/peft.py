"""LoRA adapters as PEFT's files. Except in gpt-oss and Nemotron, experts are stored one by one."""

import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl.checkpointing.base import read_tensor
from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.models.hub import MAX_CONFIG_BYTES, fetch
from nemo_rl.models.lora import Lora, kind_of
from nemo_rl.models.model import Model
from nemo_rl.models.table import SCORE_HEAD, Weight
from nemo_rl.models.targets import ALWAYS_MERGED, PEFT, has_interleaved_experts, is_mambas_output

logger = logging.getLogger(__name__)

CONFIG, TENSORS, _PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
# Any other setting that is on changes what the factors mean, or the base that they belong to.
_HARMLESS = """
auto_mapping base_model_name_or_path exclude_modules inference_mode layers_pattern layers_to_transform lora_alpha
lora_dropout megatron_core peft_version qalora_group_size r revision target_modules task_type
"""
_UNKNOWN_TO_PEFT = ("qwen3_5_moe_text", "glm5_next", "minimax_m2")  # under the names of our targets
_PLAIN: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


def write_adapter(folder: Path, model: Model, read: Callable[[Weight], Tensor], base_name: str) -> None:
    """vLLM wants all three projections of an expert, so those without an adapter get one of zeros."""
    lora = model.lora
    assert lora
    expert_units = {weight.unit for weight in model.weights if weight.expert is not None and lora.adapts(weight)}
    weights = [w for w in model.weights if lora.adapts(w) or (w.unit in expert_units and w.is_projection)]
    tensors = {}
    for weight in weights:
        for key, factor in zip(_keys(weight, model), lora.factors_of(weight), strict=True):
            tensors[key] = read(factor) if lora.adapts(weight) else torch.zeros(factor.shape)
    tensors = _as_stacks(tensors) if _is_stored_in_stacks(model) else tensors
    tensors |= {_PREFIX + weight.name: read(weight) for weight in model.weights if weight.name == SCORE_HEAD}
    save_file(tensors, folder / TENSORS, {"format": "pt"})
    modules = sorted({model.name_in_peft(weight.module) for weight in weights})
    config: dict[str, Any] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base_name}
    config |= {"r": lora.rank, "lora_alpha": lora.alpha, "bias": "none", "target_modules": modules}
    if model.architecture.score_head:
        config |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
    (folder / CONFIG).write_text(json.dumps(config | _stacked_experts(model, lora), indent=2))
    if any(map(is_mambas_output, lora.targets)):
        logger.warning("PEFT refuses an adapter on Mamba's out_proj. For transformers, export with --merged.")
    if expert_units and model.architecture.activation.inputs == 1:
        logger.warning("These files are for PEFT. vLLM cannot read the experts' adapter, so give it a --merged export.")
    if dropped := sorted({kind_of(module) for module in lora.targets if module.endswith(ALWAYS_MERGED)}):
        kinds = " and ".join(dropped)
        logger.warning("These files are for PEFT. vLLM would leave out the adapter of %s, and may not say so.", kinds)


def can_be_read_back(model: Model) -> bool:
    adapts_experts = model.lora and any(".experts." in module for module in model.lora.targets)
    return not (adapts_experts and _is_stored_in_stacks(model))


def find_adapter(name: str, model: Model) -> Path:
    """Returns the safetensors file of a PEFT adapter, after checking that it fits the recipe's adapter exactly."""
    assert model.lora
    if not can_be_read_back(model):
        raise _error(
            "Refused: reading an adapter of this family's experts is not implemented.", "Merge it, and train on that."
        )
    folder = fetch(name, f"{PEFT}.restore_from", [CONFIG, TENSORS])
    try:
        if (folder / CONFIG).stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"{CONFIG} is larger than {MAX_CONFIG_BYTES >> 20} MiB")
        config = dict(json.loads((folder / CONFIG).read_bytes()))
        ours = _stacked_experts(model, model.lora)
        if holds_head(folder / TENSORS):  # any other module that it saves whole is refused with its tensors
            config.pop("modules_to_save", None)
        _check_config({name: value for name, value in config.items() if ours.get(name) != value}, model.lora)
        with safe_open(folder / TENSORS, "pt") as file:
            _check_tensors(file, model, model.lora)
    except (OSError, ValueError, TypeError, RecursionError, SafetensorError) as error:
        raise _error(f"{folder} cannot be read: {error}.", f"Name a folder with {CONFIG} and {TENSORS}.") from None
    return folder / TENSORS


def read_factor(file: Path, factor: Weight, model: Model) -> Tensor:
    name = factor.name.replace(".experts.", ".experts.0.", factor.expert is None)
    return read_tensor(file, _key(name, model)).float()


def holds_head(file: Path) -> bool:
    """Whether an adapter comes with a score head, which `read_factor` reads too."""
    with safe_open(file, "pt") as tensors:
        return _PREFIX + SCORE_HEAD in tensors.offset_keys()


def _stacked_experts(model: Model, lora: Lora) -> dict[str, Any]:
    """The config keys that point PEFT to a MoE layer's stacked experts, where it does not find them by itself."""
    targets = sorted(map(model.name_in_peft, lora.targets))
    layers = sorted({module.rpartition(".")[0] for module in targets if ".experts." in module})
    is_stacked = _is_stored_in_stacks(model)
    if not (layers and (is_stacked or model.hf_config.get("model_type") in _UNKNOWN_TO_PEFT)):
        return {}
    inner = "gate_up" if model.architecture.activation.inputs == 2 else "up"
    two_adapters = {"rank_pattern": {"gate_up_proj": 2 * lora.rank}, "alpha_pattern": {"gate_up_proj": 2 * lora.alpha}}
    return {
        "target_modules": [module for module in targets if ".experts." not in module],
        "target_parameters": [f"{experts}.{name}_proj" for experts in layers for name in (inner, "down")],
    } | ({} if is_stacked else two_adapters)


def _is_stored_in_stacks(model: Model) -> bool:
    """PEFT stacks single experts' factors only if they have a gate's matrix and an up projection's."""
    return has_interleaved_experts(model.served_outline) or model.architecture.activation.inputs == 1


def _as_stacks(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """PEFT wraps the experts' module once for each stack, so the first stack's adapter is in the base layer."""
    parts: dict[str, list[Tensor]] = {}
    for key, tensor in tensors.items():
        key = re.sub(r"experts\.\d+\.(gate_)?up_proj", "experts.base_layer", key)
        parts.setdefault(re.sub(r"experts\.\d+\.down_proj", "experts", key), []).append(tensor)
    return {key: torch.cat(p) if ".lora_A." in key else torch.stack(p, 2).flatten(1) for key, p in parts.items()}


def _keys(weight: Weight, model: Model) -> list[str]:
    return [_key(f"{weight.name.removesuffix('.weight')}.lora_{kind}.weight", model) for kind in "AB"]


def _key(name: str, model: Model) -> str:
    """A single expert is no module in transformers, so PEFT knows it by its name in a checkpoint."""
    if ".mlp.experts." in name:
        name = model.architecture.names.published(name)
    return _PREFIX + model.name_in_peft(name)


def _check_config(config: dict[str, Any], lora: Lora) -> None:
    unknown = (name for name in config if name not in _HARMLESS.split() and config[name] not in _PLAIN.get(name, []))
    if used := [name for name in unknown if config[name]]:
        cause = f"Refused: it sets {used[0]}, and only plain LoRA on separate matrices is implemented."
        raise _error(cause, "Merge it into the model with PEFT, and train on that.")
    if (config.get("r"), config.get("lora_alpha")) != (lora.rank, lora.alpha):
        cause = f"It has rank {config.get('r')} and alpha {config.get('lora_alpha')}."
        raise _error(cause, f"Set {PEFT}.dim and {PEFT}.alpha to those.")


def _check_tensors(file: Any, model: Model, lora: Lora) -> None:
    unread, first = set(file.keys()), dict[str, str]()
    remedy = f"Make {PEFT}.target_modules name the adapter's own targets."
    for weight in filter(lora.adapts, model.weights):
        for key, factor in zip(_keys(weight, model), lora.factors_of(weight), strict=True):
            if key not in unread:
                raise _error(f"It lacks {key}.", remedy)
            unread.remove(key)
            if (shape := tuple(file.get_slice(key).get_shape())) != factor.shape:
                raise _error(f"It holds {key} as {shape}, not {factor.shape}.", "Use the model that it was made for.")
            shared = first.setdefault(factor.name, key)
            if shared != key and not file.get_tensor(key).equal(file.get_tensor(shared)):
                raise _error(f"Its experts do not share {key}.", f"Set {PEFT}.expert_layout to per_expert.")
    if (head := _PREFIX + SCORE_HEAD) in unread:
        unread.remove(head)
        if not model.architecture.score_head:
            raise _error("It is a reward model's adapter, with a head that gives scores.", "Use it in an rm recipe.")
        if (shape := tuple(file.get_slice(head).get_shape())) != (1, model.architecture.hidden_size):
            raise _error(f"It holds {head} as {shape}.", "Use an adapter with one label, for this model.")
    # PEFT stores an adapted head's base matrix too. A B of zeros changes nothing.
    others = sorted(key for key in unread if not key.endswith((".lora_A.weight", ".base_layer.weight")))
    if extra := next((key for key in others if ".lora_B." not in key or file.get_tensor(key).any()), None):
        raise _error(f"It holds {extra}, which the recipe does not adapt.", remedy)


def _error(cause: str, remedy: str) -> RecipeError:
    return refuse(f"{PEFT}.restore_from", cause, remedy)
