"""The part of a miniature that only an online recipe has: its prompts, its rewards and its engines."""

from dataclasses import replace
from pathlib import Path

from nemo_rl.checking.rehearsal.changes import LENGTH, NEW_TOKENS, Miniature
from nemo_rl.checking.rehearsal.gpus import engine_keys
from nemo_rl.config.metrics import named_ks
from nemo_rl.config.schema.engines import EMBEDDED
from nemo_rl.planning.hardware import GPUS, gpu_here
from nemo_rl.planning.offload import plan_memory
from nemo_rl.planning.plan import Plan

PROMPTS, GROUP, NOISE = 4, 4, 0.1
_MEGATRON, _GENERATION = "policy.megatron_cfg", "policy.generation"
_VLLM_SIZES = ("kv_cache_memory_bytes", "num_gpu_blocks_override", "max_num_batched_tokens")


def shrink_rollouts(miniature: Miniature, plan: Plan, folder: Path) -> None:
    _shrink_step(miniature)
    _ensure_a_gradient(miniature)
    _shrink_engines(miniature, plan)
    _fit_to_gpus(miniature) if miniature.on_gpus else _move_to_the_cpu(miniature)
    dumps = {"write_dir": miniature.real.online.rollout_dumps.write_dir and str(folder / "dumps")}
    what = "Rollout dumps: the run generates and trains, and writes any into its own folder."
    miniature.replace(what, {"grpo.rollout_dumps": dumps})
    delta = miniature.real.policy.generation.delta_refit
    if delta.enabled and (delta.shared_dir or miniature.real.cluster.in_process):  # one process has no Gloo link
        miniature.changes[f"{_GENERATION}.delta_refit.shared_dir"] = str(folder / "refits")


def _shrink_step(miniature: Miniature) -> None:
    grpo, policy = miniature.real.online, miniature.real.policy
    group = min(GROUP, grpo.num_generations_per_prompt)
    updates = min(2, grpo.num_prompts_per_step * grpo.num_generations_per_prompt // policy.train_global_batch_size)
    miniature.replace(
        f"A step: {PROMPTS} prompts x {group} responses of up to {NEW_TOKENS} tokens, in {updates} update(s).",
        {
            "grpo.num_prompts_per_step": PROMPTS,
            "grpo.num_generations_per_prompt": group,
            "policy.train_global_batch_size": PROMPTS * group // updates,
            "policy.generation_batch_size": min(policy.generation_batch_size, PROMPTS * group),
            f"{_GENERATION}.max_new_tokens": min(NEW_TOKENS, policy.generation.max_new_tokens),
        },
    )
    miniature.changes |= {
        "grpo.max_val_samples": PROMPTS,
        "grpo.val_num_generations_per_prompt": max(
            [min(2, grpo.val_num_generations_per_prompt), *named_ks(miniature.real)]
        ),
        "grpo.stop_at_validation_threshold": grpo.stop_at_validation_metric and 1e9,
    }


def _ensure_a_gradient(miniature: Miniature) -> None:
    """A random model earns no reward, and ends no response."""
    real = miniature.real
    settings = {"reward_noise": NOISE, "num_workers": 1, "max_failure_rate": 0}
    miniature.replace(
        f"Rewards: your own, moved by up to {NOISE} so that a group's differ. One failure stops the rehearsal.",
        {f"env.{name}.{key}": value for name in real.env for key, value in settings.items()},
    )
    miniature.replace("grpo.overlong_filtering: off, as every response is cut.", {"grpo.overlong_filtering": False})
    if real.online.reward_shaping.enabled and real.online.reward_shaping.stop_properly_penalty_coef == 0:
        key = "grpo.reward_shaping.stop_properly_penalty_coef"
        miniature.replace(f"{key}: 0.5, as every response is cut.", {key: 0.5})
    if (scaling := real.online.reward_scaling).enabled:
        wide = {"source_min": min(-10, scaling.source_min), "source_max": max(10, scaling.source_max)}
        changes = {f"grpo.reward_scaling.{name}": bound for name, bound in wide.items()}
        miniature.replace("grpo.reward_scaling: a wider source range, so that it keeps that difference.", changes)
    rate = 1e-4 if miniature.on_gpus else 1e-3  # for the model's width
    miniature.replace(
        f"The learning rate: {rate} from the first step, so that stale weights would show.",
        {f"{_MEGATRON}.optimizer.lr": rate, f"{_MEGATRON}.scheduler.lr_warmup_iters": 0},
    )
    if real.asynchrony.max_age:
        key = f"{_GENERATION}.guard.max_drift_per_step"
        miniature.replace(f"{key}: 10, for that rate. Fresh tokens keep the usual limit.", {key: 10})


def _shrink_engines(miniature: Miniature, plan: Plan) -> None:
    """A miniature would fit beside its engine, so it is told to offload what the real run would."""
    offload = plan_memory(miniature.real, plan, replace(gpu_here() or GPUS["H100"], taken=0)).offload
    miniature.changes |= {
        "cluster.max_engine_restarts": 0,
        f"{_GENERATION}.cpu_replicas": 1,
        f"{_GENERATION}.colocated.resources": {},
        f"{_GENERATION}.colocated.offload_policy": offload.moves_policy,
        f"{_GENERATION}.colocated.offload_engine": offload.engine,
    }


def _fit_to_gpus(miniature: Miniature) -> None:
    real = miniature.real
    kwargs = {k: v for k, v in (real.policy.generation.vllm_kwargs or {}).items() if k not in _VLLM_SIZES}
    if real.policy.generation.draft_model:
        del kwargs["speculative_config"]
        miniature.replace("The EAGLE draft: none, as it would not fit.", {f"{_GENERATION}.vllm_kwargs": kwargs})
    miniature.changes |= engine_keys(real) | {
        f"{_GENERATION}.vllm_kwargs": kwargs | {"max_num_seqs": PROMPTS * GROUP},
        f"{_GENERATION}.vllm_cfg.max_model_len": miniature.changes[LENGTH],
    }


def _move_to_the_cpu(miniature: Miniature) -> None:
    embedded = {f"{_GENERATION}.vllm_cfg.{axis}_parallel_size": 1 for axis in ("tensor", "pipeline", "expert")}
    miniature.replace("vLLM: the embedded engine.", embedded | {f"{_GENERATION}.backend": EMBEDDED.backend})
    limits = {f"{_GENERATION}.guard.{name}": None for name in ("max_logprob_error", "max_probe_error")}
    miniature.replace("The guard's limits: those for float32.", limits)
