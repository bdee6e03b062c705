"""A run's checkpoint folder, with retention. A checkpoint appears and disappears atomically, by one rename."""

import contextlib
import json
import logging
import math
import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nemo_rl.checkpointing.checkpoint import Checkpoint, DamagedCheckpoint, Progress
from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.checkpointing import CheckpointingConfig
from nemo_rl.errors import UserError, first_of
from nemo_rl.files import write_whole

logger = logging.getLogger(__name__)

_STATUS = "latest_checkpoint_status.json"


class CheckpointStore:
    def __init__(self, config: CheckpointingConfig) -> None:
        self._config = config
        self.root = Path(config.checkpoint_dir).expanduser().resolve()

    def folder_problems(self) -> Iterator[Problem]:
        """A run inside a checkpoint would start from scratch, and be deleted along with it."""
        for folder in (self.root, *self.root.parents):
            is_named_so = re.fullmatch(r"(tmp_)?step_\d+", folder.name) and (folder.parent / _STATUS).exists()
            if is_named_so or (folder / "training_info.json").exists():
                yield Problem(
                    "checkpointing.checkpoint_dir",
                    f"{folder} is the place of one checkpoint, and a run needs a folder of checkpoints.",
                    f"To resume that run, name {folder.parent}. To branch off from that step, "
                    "name it as checkpointing.resume_from, and name a new folder here.",
                )

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.root / f"step_{step}")

    def newest_first(self) -> list[Checkpoint]:
        return newest_first(self.root)

    def discard_unfinished(self) -> None:
        for folder in self.root.glob("tmp_step_*"):
            logger.warning("%s was not finished, and is removed.", folder)
            shutil.rmtree(folder)

    def set_aside(self, damaged: Checkpoint) -> None:
        """Frees the folder's name, since the run will reach that step again."""
        damaged.folder.rename(self.root / f"damaged_{damaged.folder.name}_{time.time_ns()}")

    def draft(self, step: int) -> Checkpoint:
        draft = Checkpoint(self.root / f"tmp_step_{step}")
        draft.tensors.mkdir(parents=True)
        draft.model_files.mkdir()
        return draft

    def commit(self, draft: Checkpoint, step: int) -> None:
        """Nothing is pruned before the new checkpoint is whole and on the disk."""
        fsync(*draft.folder.rglob("*"), draft.folder)
        draft.folder.rename(self.at(step).folder)
        fsync(self.root)
        status = {"last_checkpoint_step": step, "last_successful_ckpt_save_completion": time.time()}
        write_whole(self.root / _STATUS, json.dumps(status).encode(), durable=False)
        self._prune()

    def amend(self, progress: Progress) -> None:
        """Gives a committed checkpoint the metrics that came after it."""
        checkpoint = self.at(progress.total_steps)
        checkpoint.write_progress(replace(progress, optimizer_updates=checkpoint.progress().optimizer_updates))
        self._prune()

    def _prune(self) -> None:
        """Applies keep_top_k. The newer checkpoint wins a tie, one without the metric is last, a damaged one stays."""
        config = self._config
        states = _readable(self.newest_first())
        newest = next(iter(states), None)
        if newest is None or not states[newest].is_complete:  # it has no rank yet, and may not have passed its refit
            return
        values = _scores(states, config)
        if (config.metric_name or "").startswith("train:") and all(map(math.isnan, values.values())):
            logger.warning("No checkpoint has %s to rank it by, so none is deleted.", config.metric_name)
            return
        ranked = _best_first(values, config)
        for checkpoint in (c for c in ranked[config.keep_top_k or len(ranked) :] if c != newest):
            score = "none" if math.isnan(values[checkpoint]) else f"{values[checkpoint]:g}"
            rank = f" ({config.metric_name}: {score})" if config.metric_name else ""
            logger.info(
                "Deleting %s%s, since checkpointing.keep_top_k is %d.", checkpoint.folder, rank, config.keep_top_k
            )
            shutil.rmtree(checkpoint.folder.rename(self.root / f"tmp_{checkpoint.folder.name}"))


def newest_first(root: Path) -> list[Checkpoint]:
    steps = {int(path.name[5:]): path for path in root.glob("step_*") if re.fullmatch(r"step_\d+", path.name)}
    return [Checkpoint(steps[step]) for step in sorted(steps, reverse=True)]


def find_checkpoint(path: Path, best: bool = False) -> Checkpoint:
    """The checkpoint at `path`. If that is a run's checkpoint folder, its newest one, or its `best`."""
    folder = path.resolve()
    if (folder / "training_info.json").exists():
        if best:
            raise UserError(f"{path} is one checkpoint.\n  For the run's best one, name {folder.parent}.")
        found = Checkpoint(folder)
    elif checkpoints := newest_first(folder):
        found = _best_of(checkpoints) if best else checkpoints[0]
    else:
        raise UserError(f"{path}: no checkpoint here.\n  {_where_to_look(folder)}")
    found.progress()
    return found


def _where_to_look(folder: Path) -> str:
    others = newest_first(folder.parent) if re.fullmatch(r"step_\d+", folder.name) else []
    if runs := sorted({str(file.parents[1]) for file in folder.glob("*/step_*/training_info.json")}):
        return f"Name one of its runs: {first_of(runs, 8)}."
    if not others:
        return "Name a run's checkpoint_dir, or a step_N folder in it."
    steps = ", ".join(checkpoint.folder.name for checkpoint in reversed(others))
    return f"That step was never saved, or checkpointing.keep_top_k has deleted it. The run has {steps}."


def _best_of(checkpoints: list[Checkpoint]) -> Checkpoint:
    """Ranks as retention does, by the metric in the newest checkpoint's recipe."""
    states = _readable(checkpoints)
    if not states:
        return checkpoints[0]  # reading it says what is wrong
    root = checkpoints[0].folder.parent
    saved = next(iter(states)).settings().get("checkpointing", {})
    config = CheckpointingConfig(**{key: saved[key] for key in ("metric_name", "higher_is_better") if key in saved})
    values = _scores(states, config)
    best = _best_first(values, config)[0]
    if math.isnan(values[best]):
        cause = f"none has {config.metric_name}" if config.metric_name else "its checkpointing.metric_name is null"
        steps = ", ".join(checkpoint.folder.name for checkpoint in reversed(checkpoints))
        raise UserError(f"{root} has no best checkpoint, since {cause}.\n  Name one of its steps: {steps}.")
    return best


def _readable(checkpoints: list[Checkpoint]) -> dict[Checkpoint, Progress]:
    states = {}
    for checkpoint in checkpoints:
        with contextlib.suppress(DamagedCheckpoint):
            states[checkpoint] = checkpoint.progress()
    return states


def _scores(states: dict[Checkpoint, Progress], config: CheckpointingConfig) -> dict[Checkpoint, float]:
    """Scores on other prompts than the newest checkpoint's cannot be compared, so those are left out."""
    if (config.metric_name or "").startswith("val:"):
        prompts = next(iter(states.values())).validation
        states = {checkpoint: state for checkpoint, state in states.items() if state.validation in (None, prompts)}
    return {checkpoint: config.score(state.metrics or {}) for checkpoint, state in states.items()}


def _best_first(values: dict[Checkpoint, float], config: CheckpointingConfig) -> list[Checkpoint]:
    sign = -1 if config.higher_is_better else 1
    return sorted(values, key=lambda c: math.inf if math.isnan(values[c]) else sign * values[c])


def fsync(*paths: Path) -> None:
    """Waits until these files and folders are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
