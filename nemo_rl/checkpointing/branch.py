"""A branch: a new run that starts from a checkpoint of another run, its parent. The parent is only ever read."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemo_rl.checkpointing.changes import check_settings, leaves
from nemo_rl.checkpointing.checkpoint import Checkpoint, DamagedCheckpoint
from nemo_rl.checkpointing.store import CheckpointStore, find_checkpoint
from nemo_rl.config import Config
from nemo_rl.config.overrides import spelled
from nemo_rl.config.problems import Problem, RecipeError, refuse
from nemo_rl.config.schema.checkpointing import CheckpointingConfig
from nemo_rl.config.secrets import with_references
from nemo_rl.errors import UserError
from nemo_rl.tracking.identity import Identity

RESUME_FROM = "checkpointing.resume_from"
CHANGE_IT_BACK = "Change it back, or start a new run with that checkpoint as policy.model_name."
_SWITCHES = ("resume_from_best", "resume_optimizer", "resume_data_position")
_RECORD = "branched_from"
_CHECKPOINT_DIR = "checkpointing.checkpoint_dir"
_LOG_DIR = "logger.log_dir"
WRITTEN_FOLDERS = (
    _CHECKPOINT_DIR,
    _LOG_DIR,
    "grpo.rollout_dumps.write_dir",
    "policy.generation.delta_refit.shared_dir",
)
_OWN_FOLDER = f"Give the branch a folder of its own. To go on with that run itself, leave out {RESUME_FROM}."


def needs_parent(config: Config) -> bool:
    """Once a branch has a checkpoint of its own, it resumes from that."""
    return bool(config.checkpointing.resume_from) and not _own_checkpoints(config.checkpointing)


def branch_problems(config: Config) -> list[Problem]:
    """The mistakes that show without the model and the data."""
    try:
        find_parent(config)
    except RecipeError as error:
        return error.problems
    return []


def find_parent(config: Config) -> Checkpoint | None:
    """The checkpoint that a new branch starts from. None for any other run."""
    saving = config.checkpointing
    if not saving.resume_from:
        for name in _switches_unlike(CheckpointingConfig().model_dump(), saving):
            raise refuse(f"checkpointing.{name}", f"It has no effect without {RESUME_FROM}.", "Set that, or remove it.")
        return None
    try:
        if own := _own_checkpoints(saving):
            _check_existing_branch(config, own)
            return None
        parent = find_checkpoint(Path(saving.resume_from).expanduser(), saving.resume_from_best)
        if problems := [*_shared_folders(config, parent), *_ineffective(config, parent)]:
            raise RecipeError(problems)
        check_settings(parent, config.settings(), saving.resume_optimizer, CHANGE_IT_BACK)
    except RecipeError:
        raise
    except UserError as error:
        cause, _, remedy = str(error).partition("\n  ")
        raise refuse(RESUME_FROM, cause, remedy or "Name another step.") from None
    return parent


def as_branch_of(parent: Checkpoint, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings, with the record of where the branch began."""
    record = {"checkpoint": with_references(str(parent.folder)), "step": parent.progress().total_steps}
    return settings | {"checkpointing": settings["checkpointing"] | {_RECORD: record}}


def with_parent_of(own: Checkpoint, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of a resumed run, which stays the branch that it was."""
    saved = own.settings().get("checkpointing", {})
    kept = {name: saved[name] for name in ("resume_from", *_SWITCHES, _RECORD) if name in saved}
    return settings | {"checkpointing": settings["checkpointing"] | kept}


def _own_checkpoints(saving: CheckpointingConfig) -> list[Checkpoint]:
    return CheckpointStore(saving).newest_first() if saving.enabled else []


def _check_existing_branch(config: Config, own: list[Checkpoint]) -> None:
    root = own[0].folder.parent
    named = _resolved(str(config.checkpointing.resume_from))
    if root in (named, named.parent):
        raise RecipeError([_shared(config, _CHECKPOINT_DIR, root)])
    for checkpoint in own:
        with contextlib.suppress(DamagedCheckpoint):  # the resume reports it
            parent = _check_same_parent(config, checkpoint)
            break
    else:
        return
    with contextlib.suppress(DamagedCheckpoint):  # the parent may be gone by now
        if problems := list(_shared_folders(config, parent)):
            raise RecipeError(problems)


def _check_same_parent(config: Config, own: Checkpoint) -> Checkpoint:
    saving = config.checkpointing
    saved = own.settings().get("checkpointing", {})
    holds = f"{own.folder.parent} already holds"
    remedy = f"For a new branch, name a new {_CHECKPOINT_DIR} and {_LOG_DIR}. To resume this run,"
    if _RECORD not in saved:
        raise refuse(RESUME_FROM, f"{holds} a run that is no branch.", f"{remedy} leave this out.")
    parent = Path(saved[_RECORD]["checkpoint"])
    is_as_typed = saved["resume_from"] == config.settings()["checkpointing"]["resume_from"]
    if not is_as_typed and _resolved(str(saving.resume_from)) != parent:
        raise refuse(RESUME_FROM, f"{holds} a branch of {parent}.", f"{remedy} name that.")
    for name in _switches_unlike(saved, saving):
        if is_as_typed or name != "resume_from_best":
            cause = f"{holds} a branch that began with {spelled(saved[name])}."
            raise refuse(f"checkpointing.{name}", cause, f"{remedy} change it back.")
    return Checkpoint(parent)


def _switches_unlike(values: dict[str, Any], saving: CheckpointingConfig) -> list[str]:
    return [name for name in _SWITCHES if values[name] != getattr(saving, name)]


def _shared_folders(config: Config, parent: Checkpoint) -> Iterator[Problem]:
    return (_shared(config, key, folder) for key, folder in shared_folders(config, parent))


def shared_folders(config: Config, parent: Checkpoint) -> Iterator[tuple[str, Path]]:
    """The folders of another run that this one would write to, by key."""
    before = leaves(parent.settings())
    now = leaves(config.settings())
    keys = list(map(config.in_own_words, WRITTEN_FOLDERS))
    theirs = {parent.folder.parent, *(_resolved(before[key]) for key in keys[1:] if before.get(key))}
    for key in keys if config.checkpointing.enabled else keys[1:]:
        if not now.get(key):
            continue
        folder = _resolved(config.at(key))
        identity = Identity.read(folder) if folder.is_dir() else None  # it tells the parent's logs under any name
        is_named = bool(theirs & {folder, _resolved(now[key])}) or folder.is_relative_to(parent.folder)
        if is_named or (identity and identity.wandb_id == parent.progress().run_id):
            yield key, folder


def _shared(config: Config, key: str, folder: Path) -> Problem:
    cause = f"{folder} belongs to the run that {RESUME_FROM} names, and a branch never writes to its parent."
    return Problem(key, cause, _OWN_FOLDER, (RESUME_FROM,), ({key: f"{config.at(key).rstrip('/')}-branch"},))


def _ineffective(config: Config, parent: Checkpoint) -> Iterator[Problem]:
    """A branch counts its steps on from its parent's, so a limit or a schedule may be over already."""
    step = parent.progress().total_steps
    before = leaves(parent.settings())
    now = leaves(config.settings())
    if now[key := f"{config.algorithm}.max_num_steps"] <= step:
        cause = f"Nothing would be trained: a branch counts on from its parent's step, which is {step}."
        yield Problem(key, cause, f"Set it to more than {step}.", (RESUME_FROM,), ({key: step + now[key]},))
        return
    lr, min_lr = (f"policy.megatron_cfg.optimizer.{name}" for name in ("lr", "min_lr"))
    style, decay, warmup = (
        now[f"policy.megatron_cfg.scheduler.lr_{name}"] for name in ("decay_style", "decay_iters", "warmup_iters")
    )
    has_decayed = style != "constant" and step >= max(decay, warmup + 1)
    if has_decayed and before[lr] != now[lr] and now[min_lr] < now[lr] and before.get(min_lr) == now[min_lr]:
        cause = (
            f"It would have no effect: the {style} schedule reached min_lr at step {decay}, and this is step {step}."
        )
        yield Problem(lr, cause, "Raise the scheduler's lr_decay_iters, or set its lr_decay_style to constant.")


def _resolved(name: str) -> Path:
    return Path(name).expanduser().resolve()
