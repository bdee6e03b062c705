"""FP8 rollouts: which matrices a recipe quantises."""

from collections.abc import Iterator

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.generation import GenerationConfig, VllmConfig
from nemo_rl.models.fp8 import can_be_fp8, has_keyword, rollout_modules
from nemo_rl.models.model import Model
from nemo_rl.models.targets import has_interleaved_experts

_VLLM = "policy.generation.vllm_cfg"


def fp8_modules(generation: GenerationConfig, model: Model) -> frozenset[str]:
    return modules_in_fp8(generation.vllm_cfg, model) if generation.in_fp8 else frozenset()


def modules_in_fp8(vllm: VllmConfig, model: Model) -> frozenset[str]:
    """A merged weight stays out of FP8, whose rounding would swallow its adapter."""
    weights = [w for layer in model.outline.values() for w in layer if not (model.lora and model.lora.merges(w))]
    return rollout_modules(weights, vllm, model.architecture.num_layers)


def fp8_problems(generation: GenerationConfig, model: Model) -> Iterator[Problem]:
    vllm, precision = generation.vllm_cfg, f"{_VLLM}.precision"
    yield from keyword_problems(vllm, model) if generation.in_fp8 or model.quantisation else ()
    if not generation.in_fp8:
        return
    if has_interleaved_experts(model.served_outline):
        yield Problem(precision, "vLLM has no FP8 in blocks for gpt-oss.", "Remove it.", fixes=({precision: ...},))
    if modules_in_fp8(vllm, model).isdisjoint(weight.module for weight in model.served_outline):
        yield Problem(precision, "Every matrix is kept out of FP8.", "Keep fewer in bf16, or remove it.")


def keyword_problems(vllm: VllmConfig, model: Model) -> Iterator[Problem]:
    for keyword in vllm.quantization_ignored_layer_kws or ():
        if not any(has_keyword(weight, keyword) for weight in model.served_outline):
            example = next(filter(can_be_fp8, model.served_outline)).name
            cause, remedy = f"No tensor's name holds {keyword}.", f"A name is like {example}."
            yield Problem(f"{_VLLM}.quantization_ignored_layer_kws", cause, remedy, (f"{_VLLM}.precision",))
