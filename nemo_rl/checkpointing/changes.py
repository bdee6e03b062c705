"""What differs between the recipe that saved a checkpoint and the one that resumes it."""

from dataclasses import replace
from typing import Any, NamedTuple

from nemo_rl.checkpointing.checkpoint import Checkpoint
from nemo_rl.config.critic import in_critics_words
from nemo_rl.config.problems import Problem, RecipeError, is_within, refuse
from nemo_rl.config.schema.algorithms import algorithm_of
from nemo_rl.config.schema.engines import EMBEDDED
from nemo_rl.config.schema.keys import default_values
from nemo_rl.config.tree import walk
from nemo_rl.errors import UserError
from nemo_rl.models.families import MODEL_FAMILY
from nemo_rl.models.hf_config import HfConfig
from nemo_rl.models.lora import kind_of
from nemo_rl.models.model import Model, describe
from nemo_rl.models.saved import BASE_PRECISION
from nemo_rl.models.targets import PEFT

_DEFINE_THE_MODEL = (
    "policy.model_name",
    "policy.hf_config_overrides",
    "policy.random_init",
    "policy.tokenizer.name",
    "policy.precision",
    "policy.megatron_cfg.mtp_num_layers",
    "policy.megatron_cfg.freeze_moe_router",
    BASE_PRECISION,
)
_OF_AN_ADAPTER = ("enabled", "dim", "alpha", "target_modules", "exclude_modules", "expert_layout")
_DEFINE_THE_CRITIC = (
    *map(in_critics_words, _DEFINE_THE_MODEL),
    *(f"value.megatron_cfg.peft.{n}" for n in _OF_AN_ADAPTER),
)
_NEW_RUN = "Change it back, or start a new run with another checkpointing.checkpoint_dir."


class SettingChange(NamedTuple):
    before: Any
    now: Any

    def __str__(self) -> str:
        return f"{self.before} -> {self.now}"


def changes_since(checkpoint: Checkpoint, settings: dict[str, Any]) -> dict[str, SettingChange]:
    before, now = leaves(checkpoint.settings()), leaves(settings)
    return {
        key: SettingChange(before.get(key), now.get(key)) for key in before | now if before.get(key) != now.get(key)
    }


def check_changes(checkpoint: Checkpoint, settings: dict[str, Any], model: Model) -> list[str]:
    """Refuses what a resumed run cannot change, and describes each of the other changes."""
    check_settings(checkpoint, settings, with_optimizer=True, remedy=_NEW_RUN)
    check_model(checkpoint, settings, model, _NEW_RUN)
    return [f"{key}: {change}" for key, change in changes_since(checkpoint, settings).items()]


def check_algorithm(checkpoint: Checkpoint, algorithm: str) -> None:
    if (saved := algorithm_of(checkpoint.settings())) != algorithm:
        cause = f"{checkpoint.folder} is of a {saved.upper()} run, and this recipe trains {algorithm.upper()}."
        raise refuse(algorithm, cause, "To start from its weights, name it as policy.model_name, and save elsewhere.")


def check_settings(checkpoint: Checkpoint, settings: dict[str, Any], with_optimizer: bool, remedy: str) -> None:
    """Refuses a change to the model, or to what the optimizer's state means."""
    check_algorithm(checkpoint, algorithm_of(settings))
    before, now = leaves(checkpoint.settings()), leaves(settings)
    problems = [
        Problem(key, f"It changes the model: {checkpoint.folder} has {before.get(key)}.", remedy)
        for key in changes_since(checkpoint, settings)
        if any(is_within(key, section) for section in _DEFINE_THE_MODEL)
    ]
    problems = problems or [
        Problem(key, f"It changes the critic: {checkpoint.folder} has {before.get(key)}.", remedy)
        for key in changes_since(checkpoint, settings)
        if any(is_within(key, section) for section in _DEFINE_THE_CRITIC)
    ]
    if problems:
        raise RecipeError(problems)
    if with_optimizer and before["checkpointing.save_optimizer"]:
        for section in filter(settings.get, ("policy", "value")):
            _check_optimizer(checkpoint, section, before, now)


def check_model(checkpoint: Checkpoint, settings: dict[str, Any], model: Model, remedy: str) -> None:
    check_adapter(checkpoint, model, remedy)
    backend = leaves(settings)["policy.generation.backend"]
    if stored_model(checkpoint, backend, model.family).architecture != model.architecture:
        raise refuse("policy.model_name", f"Its config.json no longer fits {checkpoint.folder}.", remedy)


def _check_optimizer(checkpoint: Checkpoint, section: str, before: dict[str, Any], now: dict[str, Any]) -> None:
    name, momentum = (f"{section}.megatron_cfg.optimizer.{key}" for key in ("optimizer", "sgd_momentum"))
    remedy = "Change it back, or branch with checkpointing.resume_from and checkpointing.resume_optimizer=false."
    if before[name] != now[name] and {before[name], now[name]} != {"signsgd", "majority_signsgd"}:
        raise refuse(name, f"{checkpoint.folder} holds the state of {before[name]}, not of {now[name]}.", remedy)
    if now[name] == "sgd" and now[momentum] and not before[momentum]:
        raise refuse(momentum, f"{checkpoint.folder} was saved at 0, and holds no momentum.", remedy)


def check_adapter(checkpoint: Checkpoint, model: Model, remedy: str) -> None:
    if (stored := checkpoint.lora()) == model.lora:
        form = leaves(checkpoint.settings()).get(BASE_PRECISION) if stored else None
        if form != (model.quantisation and model.quantisation.form):
            raise refuse(BASE_PRECISION, f"{checkpoint.folder} was trained with {form or 'null'}.", remedy)
        return
    held = "a whole model"
    if stored:
        layout = "shared_outer" if stored.shared_outer else "per_expert"
        kinds = ", ".join(sorted(set(map(kind_of, stored.targets))))
        held = f"a {layout} adapter with dim {stored.rank} and alpha {stored.alpha:g}, on {kinds}"
    raise refuse(PEFT, f"It does not fit {checkpoint.folder}, which holds {held}.", remedy)


def stored_model(checkpoint: Checkpoint, backend: str, family: str | None) -> Model:
    return replace(describe(HfConfig(checkpoint.hf_config(), {}), backend, {}, family), lora=checkpoint.lora())


def model_without_recipe(checkpoint: Checkpoint) -> Model:
    """A checkpoint may be someone else's, so the function that its saved recipe names is never imported."""
    if (saved := checkpoint.settings().get("policy", {}).get("model_family")) and not checkpoint.model_family:
        cause = f"{checkpoint.folder} was trained with {MODEL_FAMILY} = {saved}."
        raise UserError(f"{cause}\n  Name your copy of that function with --model-family.")
    return stored_model(checkpoint, EMBEDDED.backend, checkpoint.model_family)


def leaves(settings: dict[str, Any]) -> dict[str, Any]:
    """Values by dotted key. A key that the run did not read, or that is newer than the checkpoint, has its default."""
    values = {key: default for key, default in walk(default_values(algorithm_of(settings))) if "${" not in str(default)}
    values.update(walk(settings))
    return {key: value for key, value in values.items() if not isinstance(value, dict | list)}
