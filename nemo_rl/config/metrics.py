"""The names in metrics.jsonl, so that one which ranks checkpoints or stops a run is checked before it starts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema import Config
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.errors import closest, did_you_mean

TOOL_COUNTS = ("tool_calls", "invalid_tool_calls")
AGENT_COUNTS = ("calls", "branches", "refused_calls", "overridden_calls", "unused_responses")
AGENT_FAILURES = ("agent_crashes", "agent_timeouts", "agent_too_many_calls", "agent_no_calls", "agent_no_rewards")
_RANKS = "checkpointing.metric_name"
_STOPS = "grpo.stop_at_validation_metric"
_RESPONSES = "grpo.val_num_generations_per_prompt"
_PASS_AT_K = re.compile(r"(?:(?:dataset|env)/[^/]+/)?pass@(\d{1,9})(?:_low|_high)?")
_ALWAYS_LOGGED = """
    reward filtered_reward advantages/mean advantages/min advantages/max total_num_tokens mean_prompt_length
    mean_gen_tokens_per_sample mean_env_tokens_per_sample mean_total_tokens_per_sample truncation_rate
    natural_termination_rate avg_turns_per_sample num_gen_batches dropped_prompts verifier_failures
    loss kl_penalty approx_entropy sampling_importance_ratio is_oob_ratio probs_ratio probs_ratio_min probs_ratio_max
    probs_ratio_clamped probs_ratio_clamped_min probs_ratio_clamped_max token_mult_prob_error gen_kl_error
    policy_kl_error js_divergence_error grad_norm lr wd num_valid_samples num_skipped_samples global_valid_seqs
    global_valid_toks skipped_updates refit_probe_error refit_bytes engine_restarts policy_restarts differing_tokens
"""
_PER_ENVIRONMENT = "reward share avg_turns_per_sample mean_gen_tokens_per_sample verifier_failures"
_VALIDATION = (
    "reward accuracy pass_k avg_length truncation_rate all_equal_rate prompts dropped_prompts verifier_failures"
)
_OF_OFFLINE_STEPS = """
    grad_norm lr wd num_valid_samples global_valid_seqs global_valid_toks total_num_tokens dropped_rows
    skipped_updates policy_restarts
"""
_OF_PAIRS = "loss accuracy rewards_chosen_mean rewards_rejected_mean"


def training_metrics(config: Config) -> list[str]:
    """The metrics that a run logs, except `reward/<name>` and `custom/<name>`, which the user's code names."""
    policy, distils = config.policy, config.on_policy_distillation.enabled
    has_tools = config.agents or any(env.tools for env in config.env.values())
    replayed = set(policy.replay_kinds) - set(policy.measured_kinds)
    groups = {
        _ALWAYS_LOGGED: True,
        " ".join(f"{name}_per_sample" for name in TOOL_COUNTS): has_tools,
        " ".join([*(f"{name}_per_sample" for name in AGENT_COUNTS), *AGENT_FAILURES]): config.agents,
        "avg_trajectory_age max_trajectory_age refitted_in_flight_rate fresh_logprob_error": config.asynchrony.max_age,
        "refit_delta_bytes refit_delta_share": policy.generation.delta_refit.enabled,
        "teacher_kl": distils,
        "mtp_loss": policy.megatron_cfg.mtp_num_layers,
        "router_replay/rerouted_share": "routed_experts" in replayed,
        "indexer_replay/reselected_share": "selections" in replayed,
        "sampling_replay/recomputed_share sampling_replay/mean_kept_tokens": "kept_sets" in replayed,
        "indexer_loss": policy.megatron_cfg.indexer_loss_coeff,
        "draft_acceptance_rate": policy.generation.speculation,
    }
    mixed = config.training_environments if len(config.data.environments) > 1 else []
    return [name for names, applies in groups.items() if applies for name in names.split()] + [
        f"env/{env}/{name}" for env in mixed for name in _PER_ENVIRONMENT.split() + ["teacher_kl"] * distils
    ]


def validation_metric_names(config: Config) -> list[str]:
    """The metrics that validation can log, except named rewards that the recipe does not declare."""
    n = config.online.val_num_generations_per_prompt
    names = _VALIDATION.split() + [f"pass@{k}{end}" for k in range(1, n + 1) for end in ("", "_low", "_high")]
    return [
        prefix + name
        for prefix, envs in _validation_parts(config).items()
        for name in names + [f"reward/{reward}" for env in envs for reward in env.reward_names]
    ]


def logged_ks(n: int) -> list[int]:
    """The k whose pass@k is logged and printed, given n responses to each prompt: the powers of two, and n."""
    return sorted({*(2**power for power in range(n.bit_length())), n})


def named_ks(config: Config) -> list[int]:
    """The k whose pass@k ranks checkpoints or stops the run."""
    names = _named_validation_metrics(config).values()
    return [int(found[1]) for name in names if (found := _PASS_AT_K.fullmatch(name))]


def required_metrics(config: Config) -> dict[str, str]:
    """The validation metrics that the run acts on, by their keys. A ranking by accuracy can do with the reward."""
    names = _named_validation_metrics(config)
    if names.get(_RANKS) == "accuracy":
        del names[_RANKS]
    return names


def metric_conflicts(config: Config) -> Iterator[Problem]:
    yield from _offline_conflicts(config) if config.offline else _online_conflicts(config)


def _offline_conflicts(config: Config) -> Iterator[Problem]:
    use, _, name = (config.checkpointing.metric_name or "").partition(":")
    losses = "loss" if config.sft else _OF_PAIRS + " preference_loss sft_loss" * bool(config.dpo)
    trained = f"{losses} {_OF_OFFLINE_STEPS} {'mtp_loss' * config.policy.megatron_cfg.mtp_num_layers}".split()
    trained += ["indexer_loss"] * (config.policy.megatron_cfg.indexer_loss_coeff > 0)
    parts = ["", *(f"dataset/{dataset}/" for dataset in config.data.validation_names)]
    validated = [part + metric for part in parts for metric in (["val_loss"] if config.sft else losses.split())]
    if use == "train" and name not in trained:
        yield unknown_metric(_RANKS, "train", name, trained)
    elif use == "val" and config.checkpointing.enabled and name not in validated:
        problem = unknown_metric(_RANKS, "validation", name, validated)
        fix = {_RANKS: f"val:{validated[0]}", "checkpointing.higher_is_better": False}
        yield problem if problem.fixes else replace(problem, fixes=(fix,))


def _online_conflicts(config: Config) -> Iterator[Problem]:
    use, _, name = (config.checkpointing.metric_name or "").partition(":")
    if use == "train":
        envs = [config.env[env] for env in config.training_environments if env in config.env]
        known = training_metrics(config) + [f"reward/{reward}" for env in envs for reward in env.reward_names]
        if not (name in known or name.startswith("custom/") or _may_be_a_reward(name, "", envs)):
            yield unknown_metric(_RANKS, "train", name, known)

    known = validation_metric_names(config)
    n = config.online.val_num_generations_per_prompt
    for key, name in _named_validation_metrics(config).items():
        if name in known or any(_may_be_a_reward(name, *part) for part in _validation_parts(config).items()):
            continue
        if (found := _PASS_AT_K.fullmatch(name)) and (k := int(found[1])) > n:
            cause = f"pass@{k} needs {k} responses to each prompt, and validation samples {n}."
            yield Problem(key, cause, f"Set {_RESPONSES} to {k} or more.", (_RESPONSES,), ({_RESPONSES: k},))
        else:
            yield unknown_metric(key, "validation", name, known)


def unknown_metric(key: str, use: Literal["train", "validation"], name: str, known: Sequence[str]) -> Problem:
    prefix = {"train": "train:", "validation": "val:"}[use] if key == _RANKS else ""
    near = [prefix + meant for meant in closest(name.removeprefix("validation/"), known, cutoff=0.7)]
    remedy = did_you_mean(near, "docs/metrics.md lists the metrics.")
    return Problem(key, f"This run logs no {use}/{name}.", remedy, fixes=tuple({key: meant} for meant in near))


def _named_validation_metrics(config: Config) -> dict[str, str]:
    use, _, name = (config.checkpointing.metric_name or "").partition(":")
    ranks = use == "val" and config.checkpointing.enabled
    names = {_STOPS: config.online.stop_at_validation_metric, _RANKS: name if ranks else None}
    return {key: name for key, name in names.items() if name is not None}


def _validation_parts(config: Config) -> dict[str, list[EnvConfig]]:
    """The prefix of each part that validation reports, with the environments that score it."""
    sources = [source for _, source in config.data.sources_in_use(trains=False) if source.env_name in config.env]
    parts = {"": [config.env[source.env_name] for source in sources]}
    parts |= {f"dataset/{source.name}/": [config.env[source.env_name]] for source in sources}
    if len(config.data.environments) > 1:
        parts |= {f"env/{source.env_name}/": [config.env[source.env_name]] for source in sources}
    return parts


def _may_be_a_reward(name: str, prefix: str, envs: Sequence[EnvConfig]) -> bool:
    """Whether only the user's code can tell: it names its own rewards, or the parts of a declared one."""
    starts = [start for env in envs for start in [f"{reward}/" for reward in env.reward_names] or [""]]
    return any(name.startswith(f"{prefix}reward/{start}") for start in starts)
