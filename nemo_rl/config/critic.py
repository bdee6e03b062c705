"""PPO's `value` section: what it takes over from `policy`, and the rules that span it and the rest of a recipe."""

import re
from collections.abc import Iterator
from typing import Any

from nemo_rl.config.megatron_conflicts import megatron_conflicts
from nemo_rl.config.overrides import spelled
from nemo_rl.config.problems import Problem, is_within
from nemo_rl.config.schema import Config
from nemo_rl.config.schema.keys import schema_keys, section_defaults
from nemo_rl.config.schema.ppo import ValueConfig
from nemo_rl.config.schema.section import Inert, Refused, mark_of, section_in
from nemo_rl.config.tree import Tree, walk

SHARE_BASE = "value.share_base"
_POLICY_KEY = re.compile(rf"\bpolicy(?=\.({'|'.join(ValueConfig.model_fields)})\b)")
_OF_THE_MODEL = ("hf_config_overrides", "model_family", "megatron_bridge", "random_init")
_NOT_INHERITED = ("megatron_cfg.mtp_", "megatron_cfg.peft.restore_from")
_OF_THE_PROCESS = ("megatron_cfg.env_vars", "megatron_cfg.deterministic_mode", "megatron_cfg.reference_kernels")
_OF_A_TRAINER = ("peft", "optimizer", "scheduler", "distributed_data_parallel_config", "checkpoint")


def in_critics_words(text: str) -> str:
    """The text with the critic's keys in place of the policy's."""
    return _POLICY_KEY.sub("value", text)


def critic_defaults(tree: Tree) -> dict[str, Any]:
    """What the recipe sets for the policy is the critic's default, but for the description of another model."""
    written = dict(walk(tree.values))
    name = written.get("value.model_name")
    is_same_model = name in (None, "${policy.model_name}", written.get("policy.model_name"))
    left_out = _NOT_INHERITED + _OF_THE_MODEL * (not is_same_model)

    def default(key: str, value: Any) -> Any:
        if section_in(schema_keys()[f"value.{key}"].annotation) and isinstance(value, dict):
            return {name: default(f"{key}.{name}", entry) for name, entry in value.items()}
        if f"policy.{key}" in written and _is_setting(key) and not key.startswith(left_out):
            return f"${{policy.{key}}}"
        return in_critics_words(value) if isinstance(value, str) and "." in key else value

    return {key: default(key, value) for key, value in section_defaults(ValueConfig).items()}


def _is_setting(key: str) -> bool:
    field = schema_keys()[f"value.{key}"]
    return not (mark_of(field, Inert) or mark_of(field, Refused) or section_in(field.annotation))


def ppo_conflicts(config: Config) -> Iterator[Problem]:
    assert config.ppo and config.value
    yield from (problem.reworded(in_critics_words) for problem in megatron_conflicts(config.value.megatron_cfg))
    yield from _algorithm(config)
    yield from _critic(config)
    if config.value.share_base:
        yield from _shared_base(config)


def _algorithm(config: Config) -> Iterator[Problem]:
    assert config.ppo
    ppo, gae = config.ppo, config.ppo.adv_estimator
    if config.at(key := "on_policy_distillation.enabled"):
        yield Problem(key, "Refused: distillation with a critic is not implemented.", "Turn it off, or use grpo.")
    if config.at(key := "loss_fn.force_on_policy_ratio") and ppo.ppo_epochs > 1:
        cause = "It needs one update a step, and each epoch makes another."
        yield Problem(key, cause, "Set ppo.ppo_epochs to 1.", ("ppo.ppo_epochs",), ({"ppo.ppo_epochs": 1},))
    if ppo.use_dynamic_sampling and ppo.num_generations_per_prompt == 1:
        key = "ppo.use_dynamic_sampling"
        cause = "It keeps the groups whose rewards differ, and a group of one response never does."
        yield Problem(key, cause, "Turn it off.", ("ppo.num_generations_per_prompt",), ({key: False},))
    if gae.length_adaptive_alpha and gae.gae_lambda_policy is not None:
        key, other = "ppo.adv_estimator.gae_lambda_policy", "ppo.adv_estimator.length_adaptive_alpha"
        yield Problem(key, f"{other} sets the policy's lambda too.", "Set this to null.", (other,), ({key: None},))


def _critic(config: Config) -> Iterator[Problem]:
    samples = config.online.num_prompts_per_step * config.online.num_generations_per_prompt
    size = config.at(key := "value.train_global_batch_size")
    if samples % size and size != config.policy.train_global_batch_size:  # the policy's has a message of its own
        cause = f"A step has {samples} samples, which updates of {size} do not divide."
        yield Problem(key, cause, f"Set it to {samples}, or to a divisor of that.", fixes=({key: samples},))
    if config.at(key := "value.max_total_sequence_length") < (length := config.policy.max_total_sequence_length):
        cause = f"The critic reads whole episodes, which have up to {length} tokens."
        yield Problem(key, cause, "Remove it.", ("policy.max_total_sequence_length",), ({key: length},))
    if config.at(key := "value.megatron_cfg.mtp_num_layers"):
        yield Problem(key, "A critic predicts no tokens.", "Set it to 0.", fixes=({key: 0},))
    for name in _OF_THE_PROCESS:
        if config.at(key := f"value.{name}") and config.at(key) != config.at(f"policy.{name}"):
            yield Problem(key, "The critic runs in the policy's processes.", f"Set policy.{name} in its place.")


def _shared_base(config: Config) -> Iterator[Problem]:
    apart = {SHARE_BASE: False}
    for key in (f"{section}.megatron_cfg.peft.enabled" for section in ("policy", "value")):
        if not config.at(key):
            cause = "The policy and the critic can share a base only while it is frozen, so both need adapters."
            yield Problem(SHARE_BASE, cause, f"Set it to false, or turn on {key}.", (key,), (apart,))
            return
    of_layers = (key.removeprefix("value.") for key in schema_keys() if key.startswith("value.megatron_cfg."))
    own = (*(f"megatron_cfg.{name}" for name in _OF_A_TRAINER), "megatron_cfg.model_overrides", *_OF_THE_PROCESS)
    names = [name for name in of_layers if _is_setting(name) and not any(is_within(name, part) for part in own)]
    for name in ("model_name", *_OF_THE_MODEL, "precision", "megatron_cfg.peft.base_precision", *names):
        key, other = f"value.{name}", f"policy.{name}"
        if (config.at(key) or None) != (config.at(other) or None) and not name.startswith(_NOT_INHERITED):
            cause = f"The critic runs on the policy's base, and {other} is {spelled(config.at(other))}."
            remedy = f"Remove it, or set {SHARE_BASE} to false for a second model."
            yield Problem(key, cause, remedy, (SHARE_BASE, other), ({key: config.at(other)}, apart))
