"""The names under `train/` in metrics.jsonl, so that `checkpointing.metric_name` is checked before a run starts."""

from collections.abc import Iterator

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema import Config
from nemo_rl.errors import closest, did_you_mean

_KEY = "checkpointing.metric_name"
_ALWAYS_LOGGED = """
    reward filtered_reward advantages/mean advantages/min advantages/max total_num_tokens mean_prompt_length
    mean_gen_tokens_per_sample mean_env_tokens_per_sample mean_total_tokens_per_sample truncation_rate
    natural_termination_rate avg_turns_per_sample num_gen_batches dropped_prompts verifier_failures
    loss kl_penalty approx_entropy sampling_importance_ratio is_oob_ratio probs_ratio probs_ratio_min probs_ratio_max
    probs_ratio_clamped probs_ratio_clamped_min probs_ratio_clamped_max token_mult_prob_error gen_kl_error
    policy_kl_error js_divergence_error grad_norm lr wd num_valid_samples num_skipped_samples global_valid_seqs
    global_valid_toks skipped_updates refit_probe_error refit_bytes engine_restarts policy_restarts
"""
_PER_ENVIRONMENT = "reward share avg_turns_per_sample mean_gen_tokens_per_sample verifier_failures"


def training_metrics(config: Config) -> list[str]:
    """The metrics that a run logs, except `reward/<name>` and `custom/<name>`, which the user's code names."""
    policy, distils = config.policy, config.on_policy_distillation.enabled
    groups = {
        _ALWAYS_LOGGED: True,
        "tool_calls_per_sample invalid_tool_calls_per_sample": any(env.tools for env in config.env.values()),
        "avg_trajectory_age max_trajectory_age refitted_in_flight_rate fresh_logprob_error": config.asynchrony.max_age,
        "teacher_kl": distils,
        "mtp_loss": policy.megatron_cfg.mtp_num_layers,
        "router_replay/rerouted_share": policy.router_replay.enabled,
        "draft_acceptance_rate": policy.generation.speculation,
    }
    mixed = config.training_environments if len(config.data.environments) > 1 else []
    return [name for names, applies in groups.items() if applies for name in names.split()] + [
        f"env/{env}/{name}" for env in mixed for name in _PER_ENVIRONMENT.split() + ["teacher_kl"] * distils
    ]


def metric_conflicts(config: Config) -> Iterator[Problem]:
    use, _, name = (config.checkpointing.metric_name or "").partition(":")
    if use == "train" and not name.startswith(("reward/", "custom/")) and name not in training_metrics(config):
        near = [f"train:{known}" for known in closest(name, training_metrics(config), cutoff=0.7)]
        remedy = did_you_mean(near, "docs/metrics.md lists the metrics.")
        yield Problem(_KEY, f"This run logs no train/{name}.", remedy, fixes=tuple({_KEY: meant} for meant in near))
