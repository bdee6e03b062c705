"""Which matrices are held in FP8, in blocks that each have a scale."""

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from nemo_rl.config.schema.generation import VllmConfig
from nemo_rl.models.table import Role, Weight

BLOCK, SCALE = 128, "_scale_inv"  # a matrix's scales are stored under its name with this ending
LAYOUT = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
_FUSED_IN_VLLM = {
    "f_a_proj": "in_proj_qkvbfg_a", "q_a_proj": "fused_qkv_a_proj", "wk": "wk_weights_proj", "up_proj": "gate_up_proj",
}  # fmt: skip


def can_be_fp8(weight: Weight) -> bool:
    """Whether GLM's and DeepSeek's published FP8 checkpoints would quantise this weight."""
    is_matrix = weight.is_projection and weight.layer is not None and weight.role is not Role.CARRIED
    return is_matrix and weight.quantisable


def has_keyword(weight: Weight, keyword: str) -> bool:
    return fnmatchcase(weight.name, f"*{keyword}*")


def rollout_modules(weights: Sequence[Weight], config: VllmConfig, layers: int) -> frozenset[str]:
    """The modules in FP8. Fused matrices share a precision, and vLLM fuses the indexer's `wk` with a bfloat16 one."""

    def is_kept(weight: Weight) -> bool:
        layer, keywords = weight.layer or 0, (*(config.quantization_ignored_layer_kws or ()), ".indexer.wk.")
        at_an_end = layer < config.num_first_layers_in_bf16 or 0 < layers - layer <= config.num_last_layers_in_bf16
        return at_an_end or any(has_keyword(weight, keyword) for keyword in keywords)

    matrices = list(filter(can_be_fp8, weights))
    kept = {weight.unit for weight in matrices if is_kept(weight)}
    return frozenset(weight.module for weight in matrices if weight.unit not in kept)


def quantization_config(weights: Iterable[Weight], quantised: frozenset[str]) -> dict[str, Any]:
    others = {weight.module for weight in weights if len(weight.shape) == 2 and ".weight" in weight.name} - quantised
    return LAYOUT | {"modules_to_not_convert": sorted(with_fused_names(others))}


def with_fused_names(modules: Collection[str]) -> set[str]:
    """vLLM's class for GLM-5.3-Flash knows a fused matrix only by its own name, and not by its parts'."""
    if not any(module.endswith(".f_a_proj") for module in modules):
        return set(modules)
    parts = (module.rpartition(".") for module in modules)
    return {*modules, *(f"{parent}.{_FUSED_IN_VLLM[last]}" for parent, _, last in parts if last in _FUSED_IN_VLLM)}


def scale_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-size // BLOCK) for size in shape)
