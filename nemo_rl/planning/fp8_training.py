"""FP8 training: which products are in FP8."""

from collections.abc import Iterator

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models.fp8 import rollout_modules
from nemo_rl.models.model import Model
from nemo_rl.planning.fp8 import keyword_problems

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
    weights = [w for layer in model.outline.values() for w in layer if not (model.lora and model.lora.merges(w))]
    return rollout_modules(weights, engine, model.architecture.num_layers)


def fp8_training_problems(policy: PolicyConfig, model: Model) -> Iterator[Problem]:
    if not policy.megatron_cfg.fp8_cfg.enabled:
        return
    if not policy.generation.in_fp8:  # or the engines' rules say it
        yield from keyword_problems(policy.generation.vllm_cfg, model)
    if not training_modules(policy, model):
        cause, remedy = "Every matrix is kept out of FP8.", "Keep fewer layers in bf16, or set it to false."
        yield Problem(_KEY, cause, remedy, (f"{_MEGATRON}.first_last_layers_bf16",), ({_KEY: False},))
