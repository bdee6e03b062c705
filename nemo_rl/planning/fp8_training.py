"""FP8 training: which products are in FP8."""

from collections.abc import Iterator

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models.model import Model
from nemo_rl.planning.fp8 import keyword_problems, modules_in_fp8

_MEGATRON = "policy.megatron_cfg"
_KEY = f"{_MEGATRON}.fp8_cfg.enabled"


def training_modules(policy: PolicyConfig, model: Model) -> frozenset[str]:
    """Those that FP8 rollouts would quantise, so whatever the engine keeps in bfloat16 stays so here too."""
    megatron, engine = policy.megatron_cfg, policy.generation.vllm_cfg
    if not megatron.fp8_cfg.enabled:
        return frozenset()
    if megatron.first_last_layers_bf16:
        ends = {
            "num_first_layers_in_bf16": max(engine.num_first_layers_in_bf16, megatron.num_layers_at_start_in_bf16),
            "num_last_layers_in_bf16": max(engine.num_last_layers_in_bf16, megatron.num_layers_at_end_in_bf16),
        }
        engine = engine.model_copy(update=ends)
    return modules_in_fp8(engine, model)


def fp8_training_problems(policy: PolicyConfig, model: Model) -> Iterator[Problem]:
    if not policy.megatron_cfg.fp8_cfg.enabled:
        return
    if not policy.generation.in_fp8:  # or the engines' rules say it
        yield from keyword_problems(policy.generation.vllm_cfg, model)
    layers = range(model.architecture.num_layers + policy.megatron_cfg.mtp_num_layers)  # an MTP layer may be idle
    if training_modules(policy, model).isdisjoint(w.module for layer in layers for w in model.outline.get(layer, ())):
        cause, remedy = "Every matrix is kept out of FP8.", "Keep fewer layers in bf16, or set it to false."
        yield Problem(_KEY, cause, remedy, (f"{_MEGATRON}.first_last_layers_bf16",), ({_KEY: False},))
