"""Which modules a recipe's adapter names."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from nemo_rl.config.problems import Problem, RecipeError
from nemo_rl.config.schema.peft import PeftConfig
from nemo_rl.errors import closest, did_you_mean
from nemo_rl.models.lora import Lora
from nemo_rl.models.table import HEAD, Role, Weight

PEFT, ALL_LINEAR = "policy.megatron_cfg.peft", "all-linear"
# vLLM's sparse attention multiplies by kv_b_proj's matrix itself, and its GLM classes have no adapter on the head.
# It also copies the indexer's matrices into a fused one, which no adapter reaches.
INDEXER_MODULES = ("indexer.wq_b", "indexer.wk", "indexer.weights_proj")
ALWAYS_MERGED = ("kv_b_proj", "lm_head", *INDEXER_MODULES)
_MEGATRON_NAMES = {
    "q_proj": "linear_qkv", "k_proj": "linear_qkv", "v_proj": "linear_qkv", "o_proj": "linear_proj",
    "q_a_proj": "linear_q_down_proj", "q_b_proj": "linear_q_up_proj",
    "kv_a_proj_with_mqa": "linear_kv_down_proj", "kv_b_proj": "linear_kv_up_proj",
    "gate_proj": "linear_fc1", "up_proj": "linear_fc1", "gate_up_proj": "linear_fc1", "down_proj": "linear_fc2",
    "wq_b": "linear_wq_b", "wk": "linear_wk", "weights_proj": "linear_weights_proj",
    "in_proj_qkv": "in_proj", "in_proj_z": "in_proj", "in_proj_b": "in_proj", "in_proj_a": "in_proj",
    "in_proj_qkvz": "in_proj", "in_proj_ba": "in_proj",
    "model": "decoder", "self_attn": "self_attention", "lm_head": "output_layer",
}  # fmt: skip


def choose_targets(config: PeftConfig, served: Sequence[Weight]) -> Lora:
    """`served` has the weights below any MTP layer, with one expert standing for all."""
    linear = [weight for weight in served if weight.is_projection]
    problems: list[Problem] = []

    def select(key: str, patterns: Sequence[str], among: Sequence[Weight], what: str) -> list[Weight]:
        found = {pattern: [weight for weight in among if _matches(pattern, weight)] for pattern in patterns}
        problems.extend(_no_match(key, patterns, name, among, what) for name in patterns if not found[name])
        return list({weight.name: weight for matches in found.values() for weight in matches}.values())

    named = select("target_modules", config.target_modules or [ALL_LINEAR], linear, "module that can be adapted")
    excludable = named + [weight for weight in linear if is_mambas_output(weight.module)]  # as NeMo-RL's recipes do
    excluded = {weight.name for weight in select("exclude_modules", config.exclude_modules, excludable, "target")}
    targets = [weight for weight in named if weight.name not in excluded]
    select("merged_modules", config.merged_modules, targets, "target")
    if problems := problems or _unusable(targets, served):
        raise RecipeError(problems)
    return Lora(
        config.dim,
        config.alpha,
        config.expert_layout == "shared_outer" and any(weight.expert is not None for weight in targets),
        frozenset(weight.module for weight in targets),
        unties=any(weight.name == HEAD and weight.role is Role.CARRIED for weight in targets),
        merged=merged_units(config.merged_modules, targets, served),
    )


def merged_units(patterns: Sequence[str], targets: Sequence[Weight], served: Sequence[Weight]) -> frozenset[str]:
    merged = [weight for weight in targets if any(_matches(pattern, weight) for pattern in patterns)]
    merged += [weight for weight in targets if weight.module.endswith(ALWAYS_MERGED)]
    merged += [weight for weight in targets if weight.expert is not None] * has_interleaved_experts(served)
    return frozenset(weight.unit for weight in (targets if takes_no_adapter(served) else merged))


def takes_no_adapter(weights: Sequence[Weight]) -> bool:
    """vLLM's text model of GLM-5.3-Flash has no LoRA, and its Nemotron with an adapter fails the refit's probe."""
    return any(weight.name.endswith(".hc_attn_fn") or ".mixer." in weight.name for weight in weights)


def has_interleaved_experts(weights: Sequence[Weight]) -> bool:
    """Whether gate and up alternate in one matrix, as in gpt-oss. vLLM and PEFT have a special format for that."""
    return any(weight.module.endswith(".experts.gate_up_proj") for weight in weights)


def adapts_indexer(lora: Lora | None) -> bool:
    return bool(lora and any(module.endswith(INDEXER_MODULES) for module in lora.targets))


def is_experts_output(module: str) -> bool:
    return module.endswith(".experts.down_proj")


def is_mambas_output(module: str) -> bool:
    """PEFT refuses an adapter on it."""
    return module.endswith(".mixer.out_proj")


def _matches(pattern: str, weight: Weight) -> bool:
    is_opt_in = weight.name == HEAD or weight.role is Role.FROZEN
    if pattern == ALL_LINEAR:
        return not is_opt_in and not (is_experts_output(weight.module) or is_mambas_output(weight.module))
    if is_opt_in and "*" in pattern.rpartition(".")[2] and not any(word in pattern for word in ("head", "indexer")):
        return False
    return any(fnmatchcase(f".{name}", f"*.{pattern}") for name in _names(weight))


def _names(weight: Weight) -> set[str]:
    module = weight.module
    fused = module.replace(".gate_proj", ".up_proj").replace(".up_proj", ".gate_up_proj")
    megatron = ".".join(_MEGATRON_NAMES.get(part, part) for part in module.split("."))
    return {module, module.replace(".experts.", ".experts.*."), fused, megatron}


def _no_match(key: str, patterns: Sequence[str], pattern: str, among: Sequence[Weight], what: str) -> Problem:
    known = sorted({name.rpartition(".")[2] for weight in among for name in _names(weight)})
    near = closest(pattern, [*known, ALL_LINEAR], cutoff=0.75)
    fixes = tuple({f"{PEFT}.{key}": [meant if name == pattern else name for name in patterns]} for meant in near)
    remedy = did_you_mean(near, f"The names are {', '.join(known)}.")
    return Problem(f"{PEFT}.{key}", f"{pattern} matches no {what}.", remedy, fixes=fixes)


def _unusable(targets: Sequence[Weight], served: Sequence[Weight]) -> list[Problem]:
    key, modules = f"{PEFT}.target_modules", {weight.module for weight in targets}
    if not targets:
        return [Problem(f"{PEFT}.exclude_modules", "It leaves no target.", "Exclude less.", (key,))]
    gates, ups = ({m.removesuffix(end) for m in modules if m.endswith(end)} for end in ("s.gate_proj", "s.up_proj"))
    is_gated = any(weight.module.endswith(".experts.gate_proj") for weight in served)
    if is_gated and any(module.endswith(".expert") for module in gates ^ ups):
        cause = "PEFT and vLLM adapt the routed experts' gate_proj and up_proj only together."
        return [Problem(key, cause, "Name both, or neither.", (f"{PEFT}.exclude_modules",))]
    return []
