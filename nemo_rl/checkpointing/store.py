"""A run's checkpoint folder. A checkpoint appears, and disappears, by one rename."""

import contextlib
import json
import logging
import os
import re
import shutil
import time
from pathlib import Path

from nemo_rl.checkpointing.checkpoint import Checkpoint, DamagedCheckpoint
from nemo_rl.config.schema.checkpointing import CheckpointingConfig
from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)


class Store:
    def __init__(self, config: CheckpointingConfig) -> None:
        self.root, self._config = Path(config.checkpoint_dir).expanduser().resolve(), config

    def newest_first(self) -> list[Checkpoint]:
        return newest_first(self.root)

    def discard_unfinished(self) -> None:
        for folder in self.root.glob("tmp_step_*"):
            logger.warning("%s was not finished, and is removed.", folder)
            shutil.rmtree(folder)

    def set_aside(self, damaged: Checkpoint) -> None:
        """The run will reach that step again."""
        damaged.folder.rename(self.root / f"damaged_{damaged.folder.name}_{time.time_ns()}")

    def draft(self, step: int) -> Checkpoint:
        draft = Checkpoint(self.root / f"tmp_step_{step}")
        draft.tensors.mkdir(parents=True)
        draft.model_files.mkdir()
        return draft

    def commit(self, draft: Checkpoint, step: int) -> None:
        """Nothing is pruned before the new checkpoint is whole and on the disk."""
        for path in [*draft.folder.rglob("*"), draft.folder]:
            _flush(path)
        draft.folder.rename(self.root / f"step_{step}")
        _flush(self.root)
        status = self.root / "tmp_status.json"
        status.write_text(
            json.dumps({"last_checkpoint_step": step, "last_successful_ckpt_save_completion": time.time()})
        )
        status.replace(self.root / "latest_checkpoint_status.json")
        for checkpoint in self._surplus():
            shutil.rmtree(checkpoint.folder.rename(self.root / f"tmp_{checkpoint.folder.name}"))

    def _surplus(self) -> list[Checkpoint]:
        """The newer wins a tie, and one without the metric ranks last. A damaged one is left for its owner to see."""
        config, everything, scores = self._config, self.newest_first(), {}
        for checkpoint in everything:
            with contextlib.suppress(DamagedCheckpoint):
                value = config.score(checkpoint.progress().metrics or {})
                scores[checkpoint] = float("-inf") if value is None else value if config.higher_is_better else -value
        ranked = sorted(scores, key=lambda checkpoint: -scores[checkpoint])
        return [checkpoint for checkpoint in ranked[config.keep_top_k or len(ranked) :] if checkpoint != everything[0]]


def newest_first(root: Path) -> list[Checkpoint]:
    steps = {int(path.name[5:]): path for path in root.glob("step_*") if re.fullmatch(r"step_\d+", path.name)}
    return [Checkpoint(steps[step]) for step in sorted(steps, reverse=True)]


def find_checkpoint(path: Path) -> Checkpoint:
    """A step's folder, or the newest in a run's."""
    found = [Checkpoint(path.resolve())] if (path / "training_info.json").exists() else newest_first(path.resolve())
    if not found:
        raise UserError(f"{path}: no checkpoint here.\n  Name a run's checkpoint_dir, or a step_N folder in it.")
    found[0].progress()
    return found[0]


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
