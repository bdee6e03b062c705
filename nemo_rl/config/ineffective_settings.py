"""Settings that would have no effect, so that the run would train something other than what its author wrote.

A recipe may inherit such settings and switch them off, so these rules look at which of two keys was written later.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemo_rl.config.critic import in_critics_words
from nemo_rl.config.overrides import LAYER, spelled
from nemo_rl.config.paths import locate
from nemo_rl.config.problems import Problem
from nemo_rl.config.schema import Config
from nemo_rl.config.schema.distillation import DISTILLATION
from nemo_rl.config.schema.refit import DELTA_REFIT
from nemo_rl.config.tree import Tree, walk
from nemo_rl.config.unsupported_keys import SCORERS
from nemo_rl.errors import closest

_MEGATRON = "policy.megatron_cfg"
_OPTIMIZER, _PEFT = f"{_MEGATRON}.optimizer", f"{_MEGATRON}.peft"
# A prefix of keys, the switch and the value that those keys need, and what happens otherwise.
_SWITCHES = (
    (f"{_PEFT}.", f"{_PEFT}.enabled", True, "the whole model would be trained"),
    (f"{DISTILLATION}.", f"{DISTILLATION}.enabled", True, "no teacher would be used"),
    ("grpo.reward_scaling.", "grpo.reward_scaling.enabled", True, "rewards would not be scaled"),
    ("grpo.reward_shaping.", "grpo.reward_shaping.enabled", True, "no response would be penalised"),
    ("grpo.async_grpo.", "grpo.async_grpo.enabled", True, "rollouts would be synchronous"),
    (f"{DELTA_REFIT}.", f"{DELTA_REFIT}.enabled", True, "refits would not use the folder"),
    ("policy.router_replay.measure_only", "policy.router_replay.enabled", True, "no routes would be recorded"),
    ("policy.indexer_replay.measure_only", "policy.indexer_replay.enabled", True, "no selections would be recorded"),
    ("policy.sampling_replay.max_", "policy.sampling_replay.enabled", True, "no kept set would be stored"),
    (f"{_OPTIMIZER}.muon_", f"{_OPTIMIZER}.optimizer", "muon", "another optimizer would train"),
    (f"{_OPTIMIZER}.sgd_", f"{_OPTIMIZER}.optimizer", "sgd", "another optimizer would train"),
    (f"{DISTILLATION}.topk_logits_k", f"{DISTILLATION}.kl_over", "top_k", "the KL would be over other tokens"),
    (f"{DISTILLATION}.mixed_kl_weight", f"{DISTILLATION}.kl_type", "mixed", "the two KLs would not be mixed"),
)
# DTensor's optimizer keys, with their Megatron counterparts.
_OPTIMIZER_KEYS = {"lr": "lr", "weight_decay": "weight_decay", "eps": "adam_eps"}
_OPTIMIZER_KEYS |= {"betas.0": "adam_beta1", "betas.1": "adam_beta2"}


def ineffective_settings(config: Config, tree: Tree) -> Iterator[Problem]:
    written = {key: value for key, value in walk(tree.values) if tree.last_layer(key)}
    yield from _switched_off(config, tree, written)
    yield from _for_dtensor(config, tree, written)
    if config.critic:  # the same rule, with the critic in the policy's place
        as_policy = Tree({"policy": tree.values.get("value")})
        as_policy.origins = {"policy" + k[5:]: origin for k, origin in tree.origins.items() if k.startswith("value.")}
        of_critic = {key: value for key, value in walk(as_policy.values) if as_policy.last_layer(key)}
        problems = _for_dtensor(config.model_copy(update={"policy": config.critic}), as_policy, of_critic)
        yield from (problem.reworded(in_critics_words) for problem in problems)
    yield from _unused_environments(config, tree, written)
    yield from _prompt_files(tree, written)
    yield from _ranking(config, tree)


def _switched_off(config: Config, tree: Tree, written: dict[str, Any]) -> Iterator[Problem]:
    words = config.in_own_words
    rules = [(words(prefix), words(switch), needed, result) for prefix, switch, needed, result in _SWITCHES]
    of_models = [rule for rule in rules if config.ppo and rule[0].startswith("policy.")]
    rules += [
        (in_critics_words(prefix), in_critics_words(switch), needed, result)
        for prefix, switch, needed, result in of_models
    ]
    for prefix, switch, needed, result in rules:
        keys = (key for key, value in written.items() if key.startswith(prefix) and value not in (None, [], {}))
        later = next((key for key in keys if tree.last_layer(key) > tree.last_layer(switch)), None)
        if later and (value := config.at(switch)) not in (None, needed):
            cause = f"It has no effect while {switch} is {spelled(value)}: {result}."
            remedy = f"Set that to {spelled(needed)}, or remove this."
            yield Problem(later, cause, remedy, (switch,), ({switch: needed},))


def _for_dtensor(config: Config, tree: Tree, written: dict[str, Any]) -> Iterator[Problem]:
    """Keys meant for DTensor. NeMo-RL's parent recipes set up both back ends, so only later keys count."""

    def is_meant(key: str, counterpart: str) -> bool:
        return key in written and tree.last_layer(key) > tree.last_layer(counterpart, f"{_MEGATRON}.enabled")

    for name, megatron_name in _OPTIMIZER_KEYS.items():
        key, counterpart = f"policy.optimizer.kwargs.{name}", f"{_OPTIMIZER}.{megatron_name}"
        if is_meant(key, counterpart) and written[key] != config.at(counterpart):
            cause = f"It configures DTensor. Megatron trains here, with {counterpart} = {config.at(counterpart):g}."
            yield Problem(key, cause, "Set that in its place.", (counterpart,), ({counterpart: written[key]},))
    for key, counterpart, remedy in (
        ("policy.optimizer.lr", f"{_OPTIMIZER}.lr", f"Set {_OPTIMIZER}.lr."),
        ("policy.optimizer.name", f"{_OPTIMIZER}.optimizer", f"Set {_OPTIMIZER}.optimizer."),
        ("policy.scheduler", f"{_MEGATRON}.scheduler", f"Move its settings to {_MEGATRON}.scheduler."),
        ("policy.dtensor_cfg.lora_cfg.enabled", f"{_PEFT}.enabled", f"Move its settings to {_PEFT}."),
    ):
        if is_meant(key, counterpart) and written[key] and written[key] != "torch.optim.AdamW":
            yield Problem(key, "It configures DTensor, and Megatron trains here.", remedy, (counterpart,))


def _unused_environments(config: Config, tree: Tree, written: dict[str, Any]) -> Iterator[Problem]:
    """An unused environment is fine if a parent's data set named it, or if it was written with the chosen one."""
    used = config.data.environments
    once_named = {origin.text for key, origin in tree.history if key.endswith(".env_name")}
    choices = [key for key in tree.origins if key.endswith(".env_name")] or [f"env.{name}" for name in used]
    for key, section in written.items():
        name = key.removeprefix("env.")
        if name == key or "." in name or name in (*used, *once_named) or not isinstance(section, dict):
            continue
        matters = section.keys() & {*SCORERS, "tools"} or closest(name, used, cutoff=0.7)
        if matters and tree.last_layer(key) > tree.last_layer(*choices):
            cause = f"No data set uses this environment, so the rewards would come from {', '.join(used)}."
            yield Problem(key, cause, f"Set data.train.env_name to {name}, or remove it.", ("data.train",))


def _prompt_files(tree: Tree, written: dict[str, Any]) -> Iterator[Problem]:
    """A recipe in a NeMo-RL checkout names that checkout's prompts by the paths that our prompts have too."""
    for key, name in written.items():
        if key.endswith("prompt_file") and str(name).startswith("examples/") and tree.last_layer(key) < LAYER:
            beside = (folder / name for folder in Path(tree.origins[key].place.rpartition(":")[0]).resolve().parents)
            meant, used = next(filter(Path.is_file, beside), None), locate(name)
            if meant and used.is_file() and meant.read_bytes() != used.read_bytes():
                cause = f"From this folder the path means {used.resolve()}, and the recipe's checkout has {meant}."
                remedy = "Run from that checkout's root, or give the whole path."
                yield Problem(key, cause, remedy, fixes=({key: str(meant)},))


def _ranking(config: Config, tree: Tree) -> Iterator[Problem]:
    key, other = "checkpointing.metric_name", "checkpointing.higher_is_better"
    is_a_cost = str(config.at(key)).endswith(("loss", "_error", "_kl", "kl_penalty", "_failures", "truncation_rate"))
    if is_a_cost and config.at(other) and tree.last_layer(key) > tree.last_layer(other):
        cause = "The checkpoints with the highest value would be kept, and the others deleted."
        yield Problem(key, cause, f"Set {other} too.", (other,), ({other: False},))
    is_a_gain = str(config.at(key)).endswith(("accuracy", "reward"))
    if is_a_gain and not config.at(other) and tree.last_layer(key) > tree.last_layer(other):
        cause = "The checkpoints with the lowest value would be kept, and the others deleted."
        yield Problem(key, cause, f"Set {other} too.", (other,), ({other: True},))
