"""Warnings about a recipe that will run, but perhaps not as its author expects."""

import math
from collections.abc import Iterable, Iterator

from nemo_rl.checking.paths import unseen_files
from nemo_rl.checking.resources import decimal_size
from nemo_rl.config import Config
from nemo_rl.config.problems import Problem
from nemo_rl.config.recipe import Recipe
from nemo_rl.config.schema.distillation import DISTILLATION, TEACHERS
from nemo_rl.config.schema.generation import LAYERS_IN_BF16
from nemo_rl.config.schema.keys import schema_keys
from nemo_rl.config.schema.megatron import SPARSE_KERNEL
from nemo_rl.models.targets import PEFT, is_experts_output
from nemo_rl.planning.context import context_advice
from nemo_rl.planning.episodes import micro_batch_tokens
from nemo_rl.planning.features import kept_set_advice
from nemo_rl.planning.plan import Plan, segment_problems
from nemo_rl.planning.policy import PIPELINE
from nemo_rl.planning.teacher_memory import teacher_bytes_per_step
from nemo_rl.planning.teachers import teachers_of

_MEGATRON, _LENGTH = "policy.megatron_cfg", "policy.max_total_sequence_length"
_KERNELS = {
    "tilelang": "TileLang's was over 2.5 times slower than ours on an H200, and has not run with these layers.",
    "cudnn": "cuDNN's needs FlashMLA, and has been neither run nor timed with these layers.",
}
_CLIPPING = ("ratio_clip_min", "ratio_clip_max", "ratio_clip_c", "use_cispo", "disable_ppo_ratio")
_OF_BASELINES = ("grpo.normalize_rewards", "grpo.use_leave_one_out_baseline")
_OF_THE_RATIO = tuple(f"loss_fn.{name}" for name in _CLIPPING)
_OF_REWARDS = (*_OF_BASELINES, "grpo.reward_scaling.enabled", "grpo.reward_shaping.enabled")
_OF_ADVANTAGES = ("grpo.advantage_clip_low", "grpo.advantage_clip_high", *_OF_THE_RATIO)
_OF_ADVANTAGES += ("loss_fn.sequence_level_importance_ratios",)
_READ_BY_GRPO = {"loss_fn.custom": _OF_THE_RATIO, "grpo.adv_estimator.custom": _OF_BASELINES}
_CORRECTION = "loss_fn.use_importance_sampling_correction"
_MANY_BYTES = 20e9
_ONLY_COLOCATED = ("policy.generation.colocated.offload_policy", "policy.generation.colocated.offload_engine")
_ONLY_IN_FP8 = (*LAYERS_IN_BF16, "quantization_ignored_layer_kws", "pow2_weight_scaling_factors")


def advice(recipe: Recipe, plan: Plan | None) -> Iterator[Problem]:
    yield from _keys_without_effect(recipe)
    yield from _lengths(recipe.config)
    yield from () if recipe.config.offline else _determinism(recipe.config)
    yield from () if recipe.config.offline else kept_set_advice(recipe.config.policy)
    yield from unseen_files(recipe.config)
    yield from segment_problems(recipe.config.cluster)
    yield from _distillation(recipe.config, plan) if recipe.config.on_policy_distillation.enabled else ()
    if plan:
        yield from _idle_ranks(recipe.config, plan)
        yield from _model(recipe.config, plan)


def _keys_without_effect(recipe: Recipe) -> Iterator[Problem]:
    megatron, written = recipe.config.policy.megatron_cfg, recipe.origins
    data = recipe.config.data
    used = {"math", *(source.env_name for _, source in data.sources("train") + data.sources("validation"))}
    chosen_in = max((origin.layer for key, origin in written.items() if key.endswith(".env_name")), default=0)
    for key in written:
        section, _, name = key.rpartition(".")
        is_inherited = written[key].layer < max(chosen_in, 1)  # layer 0 is a snapshot's, which `submit` checked
        if section == "env" and name not in used and "nemo_gym" not in name and not is_inherited:
            yield Problem(key, "No data set uses this environment.", "Name it in an env_name, or remove it.")
    agents, turns = recipe.config.agents, "grpo.max_rollout_turns"
    if len(agents) == len(data.environments) and (recipe.config.at(turns) or 1) > 1:
        yield Problem(turns, "An agent decides on its own turns.", f"Set env.{next(iter(agents))}.max_calls instead.")
    switches = {
        "recompute_modules": "activation_checkpointing",
        "offload_modules": "fine_grained_activation_offloading",
    }
    for name, switch in switches.items():
        if getattr(megatron, name) and not getattr(megatron, switch):
            yield Problem(f"{_MEGATRON}.{name}", f"It has no effect while {switch} is off.", "Turn that on.")
    switch, folder = "checkpointing.enabled", "checkpointing.checkpoint_dir"
    is_inherited = switch in written and folder in written and written[switch].layer < written[folder].layer
    if is_inherited and not recipe.config.checkpointing.enabled:
        yield Problem(folder, f"Nothing is saved, since the parent recipe turns {switch} off.", "Set that to true.")
    for custom, names in _READ_BY_GRPO.items():
        for key in _changed(recipe.config, names if recipe.config.at(custom) else ()):
            yield Problem(key, f"It has an effect only if {custom} reads it from batch.config.", "Check that it does.")
    vllm = "policy.generation.vllm_cfg"
    generation = recipe.config.policy.generation
    for key in () if generation.in_fp8 else filter(recipe.config.at, (f"{vllm}.{name}" for name in _ONLY_IN_FP8)):
        yield Problem(key, f"It has no effect while {vllm}.precision is not fp8.", "Remove it.")
    ignored = {
        f"{vllm}.kv_cache_dtype": generation.vllm_cfg.kv_cache_dtype != "auto" and not generation.has_fp8_cache,
        "policy.generation.vllm_kwargs": generation.vllm_kwargs and not generation.engine_kwargs,
    }
    for key in filter(ignored.get, ignored):
        yield Problem(key, "It has no effect on the embedded engine.", "Remove it, or use vllm.")
    for key in () if generation.colocated.enabled else filter(recipe.config.at, _ONLY_COLOCATED):
        yield Problem(key, "It frees nothing that is needed, as the engines are not colocated.", "Remove it.")
    if generation.delta_refit.enabled and recipe.config.policy.engine_precision == "float32":
        cause = "In float32 a step changes nearly every trained weight, so a delta is hardly smaller than a full refit."
        yield Problem("policy.generation.delta_refit.enabled", cause, "Generate in bfloat16, or turn it off.")
    if (asynchrony := recipe.config.asynchrony).recomputes_cache and asynchrony.max_age and not asynchrony.in_flight:
        key = "grpo.async_grpo.recompute_kv_cache_after_weight_updates"
        yield Problem(key, "It has no effect while in_flight_weight_updates is off.", "Turn that on, or remove it.")


def _changed(config: Config, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if config.at(key) != schema_keys()[key].default]


def _distillation(config: Config, plan: Plan | None) -> Iterator[Problem]:
    section = config.on_policy_distillation
    idle: dict[str, str] = {}  # the reason, by key
    if section.kl_over != "top_k":
        idle[f"{DISTILLATION}.topk_logits_k"] = "kl_over is not top_k"
    if section.kl_type != "mixed":
        idle[f"{DISTILLATION}.mixed_kl_weight"] = "kl_type is not mixed"
    if not config.online.learns_from_rewards:
        idle |= dict.fromkeys(_OF_REWARDS, "grpo.adv_estimator.name is opd")
    if not config.has_policy_gradient:
        keys = [*_OF_ADVANTAGES, *filter(config.at, [_CORRECTION])]  # a correction that is unset has become false
        idle |= dict.fromkeys(keys, f"the KL over {section.kl_over} is the only objective")
    for key in _changed(config, idle):
        yield Problem(key, f"It has no effect on the update while {idle[key]}.", "Remove it.")
    for teacher in (t for t in teachers_of(config) if t.config.random_init):
        cause = f"The teacher for {', '.join(teacher.environments)} has random weights, and nothing to teach."
        remedy = f"Name a trained one with ++{TEACHERS}.{teacher.environments[0]}=FOLDER."
        yield Problem(teacher.renamed("policy.random_init"), cause, remedy)
    if plan and (size := teacher_bytes_per_step(config, plan)) > _MANY_BYTES:
        cause = f"Up to {decimal_size(size)} of the teachers' scores pass through the driver in each step."
        yield Problem(f"{DISTILLATION}.kl_over", cause, "Compare fewer tokens with top_k, or take smaller steps.")


def _lengths(config: Config) -> Iterator[Problem]:
    policy, length = config.policy, config.policy.max_total_sequence_length
    section = "sequence_packing" if policy.sequence_packing.enabled else "dynamic_batching"
    for name in ("train_mb_tokens", "logprob_mb_tokens") if policy.batching_by_tokens else ():
        if getattr(policy.batching_by_tokens, name) < length:
            cause = f"A sequence may have {length} tokens. A longer one than this gets a micro-batch of its own."
            yield Problem(f"policy.{section}.{name}", cause, "Memory is estimated for that.", (_LENGTH,))


def _determinism(config: Config) -> Iterator[Problem]:
    """A response's rounding depends on its batch, and these features fill batches as requests happen to arrive."""
    reasons = {
        "vLLM": config.policy.generation.engine.paged_cache,
        "asynchronous rollouts": config.asynchrony.max_age or config.asynchrony.max_generating,
        "several turns": config.max_turns > 1,
    }
    found = " and ".join(name for name, applies in reasons.items() if applies)
    if found and config.policy.megatron_cfg.deterministic_mode and not config.online.rollout_dumps.read_dir:
        cause = f"With {found}, timing changes the rollouts, so two runs will differ."
        yield Problem(f"{_MEGATRON}.deterministic_mode", cause, "Write rollout dumps: a run from those repeats.")


def _idle_ranks(config: Config, plan: Plan) -> Iterator[Problem]:
    samples, data, stages = config.policy.train_global_batch_size, plan.policy.data, len(plan.policy.stages)
    key = "policy.train_global_batch_size"
    if samples < data:
        yield Problem(key, f"An update's {samples} samples leave some of {data} data-parallel ranks idle.", "Raise it.")
    elif plan.on_gpus and (count := micro_batch_tokens(config, plan, training=True)[1]) < stages - 1:
        idle = (stages - 1) / (count + stages - 1)
        cause = f"With {count} micro-batches for {stages} stages, the pipeline is idle {idle:.0%} of an update."
        yield Problem(PIPELINE, cause, f"Raise {key}, or use smaller micro-batches.")
    engines = plan.engines.replicas * plan.engines.data_parallel_size
    if (
        engines
        and (prompts := math.ceil(config.online.num_prompts_per_step * config.online.batch_multiplier)) < engines
    ):
        idle = engines - prompts
        cause = f"A group stays on one engine, so {prompts} prompts leave {idle} of {engines} engines idle."
        yield Problem("grpo.num_prompts_per_step", cause, "Raise it, or use fewer and larger engines.")


def _model(config: Config, plan: Plan) -> Iterator[Problem]:
    model, policy = plan.model.architecture, config.policy
    yield from context_advice(policy.megatron_cfg, model)
    if model.indexer and policy.max_total_sequence_length <= model.indexer.top_k:
        cause = f"No sequence is longer than index_topk = {model.indexer.top_k}, so sparse attention is never used."
        yield Problem(_LENGTH, cause, "That trains well, and shows nothing about longer contexts.")
    if plan.on_gpus and policy.megatron_cfg.reference_kernels:
        yield Problem(f"{_MEGATRON}.reference_kernels", "Plain torch is slower, and needs more memory.", "Remove it.")
    if plan.on_gpus and model.linear_attention and policy.precision == "float32":
        cause = f"In float32, {model.linear_attention.name} runs as plain torch: slowly."
        yield Problem("policy.precision", cause, "Use bfloat16.")
    if (kernel := policy.megatron_cfg.sparse_attention_kernel) != "triton":
        yield Problem(SPARSE_KERNEL, f"{_KERNELS[kernel]} The predicted memory is that of ours.", "Remove it.")
    differs = policy.engine_precision == "bfloat16" and policy.generation.engine.sets_precision
    is_uncorrected = config.has_policy_gradient and not config.loss_fn.use_importance_sampling_correction
    if model.experts and differs and is_uncorrected and not config.loss_fn.sequence_level_importance_ratios:
        cause = "In bfloat16, engine and trainer choose other experts for some tokens, and nothing corrects for it."
        yield Problem(_CORRECTION, cause, "Turn it on.")
    if (lora := plan.model.lora) and any(map(is_experts_output, lora.targets)):
        cause = "With routed experts' down_proj, published runs drifted from 0.005 to 0.058 in log-probability error."
        yield Problem(f"{PEFT}.target_modules", cause, f"Add experts.down_proj to {PEFT}.exclude_modules.")
    if lora and policy.megatron_cfg.peft.expert_layout == "shared_outer" and not lora.shared_outer:
        yield Problem(f"{PEFT}.expert_layout", "It has no effect, as no routed expert is a target.", "Remove it.")
