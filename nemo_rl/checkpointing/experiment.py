"""Whether a recipe continues the experiment in a checkpoint, or is another one that has the same folder."""

import json
import re
import shlex
from collections.abc import Sequence
from typing import Any

from nemo_rl.checkpointing.changes import SettingChange, changes_since
from nemo_rl.checkpointing.checkpoint import Checkpoint
from nemo_rl.config.problems import is_within, refuse
from nemo_rl.config.schema.algorithms import algorithm_of
from nemo_rl.config.schema.reward_model import REWARD_MODEL

DATA = "data"
_FOLDER = "checkpointing.checkpoint_dir"
_NEW_FOLDERS = f"For a new experiment, give it its own {_FOLDER} and logger.log_dir."
_DEFINES_THE_EXPERIMENT = re.compile(
    r"""(grpo|ppo)\.(seed|num_prompts_per_step|num_generations_per_prompt|overlong_filtering|use_dynamic_sampling)
    | ppo\.(ppo_epochs|policy_training_start_step) | value_loss_fn\..+
    | (grpo|ppo)\.(adv_estimator\.|advantage_clip_|reward_scaling\.|reward_shaping\.(?!max_response_length)).+
    | (sft|dpo|rm)\.(?!max_num_|val_|nonfinite_).+
    | loss_fn\.(?!use_importance_sampling_correction).+  # that key follows the engines' precision
    | (policy|value)\.(model_family|train_global_batch_size|megatron_cfg\.scheduler\..+)
    | policy\.generation\.(temperature|top_p|top_k)
    | (policy|value)\.megatron_cfg\.optimizer\.(lr|min_lr|clip_grad|adam_.+|.*weight_decay|.+_momentum)
    | on_policy_distillation\.(enabled|kl_.+|mixed_kl_weight)
    | data\.(shuffle|(train\.\d+|default)\.(weight|seed|env_name))
    | env\..+\.(reward|rewards|step|episode_runner|model_name|function)""",
    re.VERBOSE,
)
_NAMES_THE_DATA = re.compile(r"data\.(train|default)\..+")
_CHANGES_NO_RESULT = re.compile(
    r"(logger|cluster|checkpointing)\..+|.+_parallel_(size|layout)|.+\.(overlap_\w+|bucket_size|use_custom_fsdp)"
)
_DECAY_STEPS = [f"{section}.megatron_cfg.scheduler.lr_decay_iters" for section in ("policy", "value")]


def check_experiment(checkpoint: Checkpoint, settings: dict[str, Any], data: str, allowed: Sequence[str]) -> bool:
    """Refuses another experiment, except for `allowed` keys. Returns whether the training data is the same."""
    changes = _real_changes(checkpoint, settings)
    found = {key: f"{key}: {change}" for key, change in changes.items() if _DEFINES_THE_EXPERIMENT.fullmatch(key)}
    if other_data := data_change(checkpoint, settings, data):
        found[DATA] = other_data
    if refused := [key for key in found if not any(is_within(key, section) for section in allowed)]:
        differences = "".join(f"\n    {found[key]}" for key in refused)
        override = shlex.quote(f"checkpointing.allowed_changes=[{','.join([*allowed, *refused])}]")
        raise refuse(
            _FOLDER,
            f"{checkpoint.folder} belongs to another experiment:{differences}",
            f"{_NEW_FOLDERS}\n  To go on from that checkpoint with these changes, add {override}",
        )
    return DATA not in found


def data_change(checkpoint: Checkpoint, settings: dict[str, Any], data: str) -> str | None:
    """How the training data, whose fingerprint is `data`, differs from the checkpoint's."""
    if earlier := checkpoint.progress().data:
        return None if earlier == data else f"the training data: {earlier} -> {data}"
    changes = changes_since(checkpoint, settings)  # format 1 knows its data only by name
    return next((f"{key}: {change}" for key, change in changes.items() if _NAMES_THE_DATA.fullmatch(key)), None)


def check_finished(checkpoint: Checkpoint, settings: dict[str, Any], limit: str, edits: Sequence[str] = ()) -> None:
    """Refuses a run that would train nothing, unless it is the same run that finished in this checkpoint."""
    changes = _real_changes(checkpoint, settings)
    settings_changed = [f"{key}: {change}" for key, change in changes.items() if not _CHANGES_NO_RESULT.fullmatch(key)]
    if found := [f"\n    {change}" for change in (*settings_changed, *edits)]:
        cause = f"Nothing would be trained: {checkpoint.folder} has reached {limit}, with other settings:"
        raise refuse(_FOLDER, cause + "".join(found), f"{_NEW_FOLDERS} To train that checkpoint on, raise {limit}.")


def _real_changes(checkpoint: Checkpoint, settings: dict[str, Any]) -> dict[str, SettingChange]:
    changes = changes_since(checkpoint, settings)
    for key in _DECAY_STEPS:
        if changes.get(key) == changes.get(f"{algorithm_of(settings)}.max_num_steps"):  # it follows the run's length
            changes.pop(key, None)
    for key in [k for k in changes if k.startswith("env.") and k.split(".")[1] not in settings.get("env", ())]:
        del changes[key]  # if that environment was in use, an env_name has changed too
    saved = checkpoint.settings().get("env", {})
    for name, now in settings.get("env", {}).items():
        before = saved.get(name, {})
        if before.get("rewards") or now.get("rewards"):  # entries move in the list, so it is compared as a whole
            listed = re.compile(rf"env\.{re.escape(name)}\.(reward|rewards\..+|options\..+)")
            changes = {key: change for key, change in changes.items() if not listed.fullmatch(key)}
            changes |= _reward_changes(f"env.{name}", before, now)
    return {key: change for key, change in changes.items() if not _is_a_move(key, change)}


def _reward_changes(section: str, before: dict[str, Any], now: dict[str, Any]) -> dict[str, SettingChange]:
    """Only the rewards with a weight change a result, whatever their order, names and folders."""

    def summary(env: dict[str, Any]) -> dict[str, Any]:
        only = (
            env.get("reward")
            or (env.get("model_name") and REWARD_MODEL)
            or env.get("math_verify_impl", "hf_math_verify")
        )
        is_an_agent = env.get("function") or env.get("command")
        has_none = env.get("step") or (is_an_agent and not (env.get("reward") or env.get("model_name")))
        entries = env.get("rewards") or ([] if has_none else [{"function": only}])
        weighted = [entry for entry in entries if entry.get("weight", 1)]
        terms = sorted(f"{entry.get('weight', 1):g} x {_function_name(entry['function'])}" for entry in weighted)
        options = sorted(json.dumps(own["options"], sort_keys=True) for own in (env, *weighted) if own.get("options"))
        return {"rewards": " + ".join(terms) or "none", "options": options}

    old, new = summary(before), summary(now)
    return {f"{section}.{name}": SettingChange(old[name], new[name]) for name in old if old[name] != new[name]}


def _function_name(path: object) -> str:
    return re.split("[.:]", str(path))[-1]


def _is_a_move(key: str, change: SettingChange) -> bool:
    """Whether only a function's path changed, as it does when `submit` copies the user's code to a new folder."""
    if re.fullmatch(r"env\..+\.command(\.\d+)?", key):
        return len({re.sub(r"[^\s'\"]*/(?=[^/]+\.py)", "", str(words)) for words in change}) == 1
    names = set(map(_function_name, change))
    return (
        bool(re.fullmatch(r"env\..+\.(reward|step|episode_runner|function|tools\.\d+)|.+\.(custom|model_family)", key))
        and len(names) == 1
    )
