"""Rules that involve several keys. They are checked on a config whose values are each valid."""

from collections.abc import Iterator

from nemo_rl.config.data_conflicts import data_problems
from nemo_rl.config.megatron_conflicts import megatron_conflicts
from nemo_rl.config.metrics import metric_conflicts
from nemo_rl.config.online_conflicts import online_conflicts
from nemo_rl.config.problems import Problem
from nemo_rl.config.schema import Config
from nemo_rl.config.schema.engines import EMBEDDED


def find_conflicts(config: Config) -> Iterator[Problem]:
    yield from _aliases(config)
    yield from megatron_conflicts(config.policy.megatron_cfg)
    yield from data_problems(config.data, config.row_kind)
    yield from _packing(config)
    yield from _score_head(config)
    yield from _in_process(config)
    yield from metric_conflicts(config)
    yield from _offline(config) if config.offline else online_conflicts(config)


def _offline(config: Config) -> Iterator[Problem]:
    if config.at(key := "policy.megatron_cfg.mtp_num_layers") and not config.sft:
        yield Problem(
            key, f"Refused: {config.algorithm} has no loss for an MTP layer.", "Set it to 0.", fixes=({key: 0},)
        )
    if config.dpo and not (config.dpo.preference_loss_weight or config.dpo.sft_loss_weight):
        cause, other = "With both weights at 0, nothing would be learned.", "dpo.sft_loss_weight"
        yield Problem("dpo.preference_loss_weight", cause, "Raise one of them.", (other,))


def _score_head(config: Config) -> Iterator[Problem]:
    section, key = config.policy.reward_model_cfg, "policy.reward_model_cfg"
    if section.enabled != (config.rm is not None):
        cause, fix = "Every rm recipe trains a score head, and no other does.", {f"{key}.enabled": not section.enabled}
        yield Problem(f"{key}.enabled", cause, "Remove it.", fixes=(fix,))
    elif section.enabled and section.reward_model_type != "bradley_terry":
        yield Problem(f"{key}.reward_model_type", "Refused: a reward model learns from pairs.", "Use bradley_terry.")


def _packing(config: Config) -> Iterator[Problem]:
    for section in ("policy", "value"):
        key, other = f"{section}.dynamic_batching.enabled", f"{section}.sequence_packing.enabled"
        if config.at(key) and config.at(other):
            yield Problem(key, "Sequence packing is on as well.", f"Turn off this or {other}.", (other,))


def _aliases(config: Config) -> Iterator[Problem]:
    """NeMo-RL has two names for each of these settings."""
    for alias, key in (
        ("grpo.adv_estimator.normalize_rewards", "grpo.normalize_rewards"),
        ("grpo.adv_estimator.use_leave_one_out_baseline", "grpo.use_leave_one_out_baseline"),
        ("policy.megatron_cfg.optimizer.clip_grad", "policy.max_grad_norm"),
        ("value.megatron_cfg.optimizer.clip_grad", "value.max_grad_norm"),
    ):
        if (config.at(alias) or 0) != (config.at(key) or 0):  # 0 and null both turn clipping off
            cause = f"It conflicts with {key} = {config.at(key)}: the two name one setting."
            yield Problem(alias, cause, f"Remove it and set {key} alone.", (key,))


def _in_process(config: Config) -> Iterator[Problem]:
    cluster = {"cluster.gpus_per_node": 0, "cluster.num_nodes": 1, "cluster.cpu_ranks": 1}
    needs = cluster | {"policy.generation.backend": EMBEDDED.backend}
    wrong = {key: value for key, value in needs.items() if config.at(key) != value}
    if config.cluster.in_process and wrong:
        cause = "One process runs one policy rank and the embedded engine, on the CPU."
        remedy = f"Set {', '.join(f'{key}={value}' for key, value in wrong.items())}, or turn it off."
        yield Problem("cluster.in_process", cause, remedy, tuple(wrong), (wrong, {"cluster.in_process": False}))
