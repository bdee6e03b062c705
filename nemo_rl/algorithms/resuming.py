"""What a run would resume from, and whether it may. All of it is known before a worker starts."""

import hashlib
import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nemo_rl.checkpointing.changes import check_changes
from nemo_rl.checkpointing.checkpoint import Checkpoint, Progress
from nemo_rl.checkpointing.experiment import check_experiment
from nemo_rl.checkpointing.store import CheckpointStore
from nemo_rl.checkpointing.tensors import DamagedCheckpoint, StoredTensors
from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.data.examples import Example
from nemo_rl.generation.group import Engines
from nemo_rl.models.model import Model
from nemo_rl.rollout.dumps import DumpedBatches
from nemo_rl.rollout.inputs import Inputs
from nemo_rl.rollout.validation import Validator
from nemo_rl.tracking.identity import Identity
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import new_launch_folder

logger = logging.getLogger(__name__)

_SAMPLED_ROWS = 64
_RUN_FILES = ("metrics.jsonl", "run.json")


def fingerprint(examples: Sequence[Example]) -> str:
    """Hashes a few evenly spread rows and counts them all, so that it costs the same for any data set."""
    indices = sorted({(len(examples) - 1) * index // (_SAMPLED_ROWS - 1) for index in range(_SAMPLED_ROWS)})
    rows = [(example.messages, example.gold) for example in map(examples.__getitem__, indices)]
    digest = hashlib.sha256(json.dumps(rows, sort_keys=True, default=str).encode()).hexdigest()
    return f"{len(examples)} rows (checksum {digest[:12]})"


@dataclass
class ResumeCandidates:
    """The checkpoints that a run may resume from, newest first, as far as the driver alone can tell."""

    config: Config
    model: Model
    data: str
    validation: str | None
    store: CheckpointStore
    intact: list[Checkpoint]
    damaged: list[Checkpoint] = field(default_factory=list)
    start: Progress = field(default_factory=Progress)  # where the run goes on

    @classmethod
    def find(cls, config: Config, model: Model, data: str, validation: str | None = None) -> "ResumeCandidates":
        """`data` and `validation` are fingerprints."""
        start = Progress(data=data, validation=validation)
        found = cls(config, model, data, validation, CheckpointStore(config.checkpointing), [], start=start)
        if config.checkpointing.enabled:
            found.intact = found.store.newest_first()
            found._choose()
        return found

    def reject_newest(self, error: DamagedCheckpoint) -> None:
        self._skip(error)
        self._choose()

    def _choose(self) -> None:
        while self.intact:
            try:
                self.start = self._checked(self.intact[0])
                return
            except DamagedCheckpoint as error:
                self._skip(error)
        if self.damaged:
            cause = f"Every checkpoint in {self.store.root} is damaged."
            raise refuse("checkpointing.checkpoint_dir", cause, "Restore one, or name another folder to start afresh.")

    def _skip(self, error: DamagedCheckpoint) -> None:
        logger.warning("%s is damaged and is skipped: %s.", self.intact[0].folder.name, error)
        self.damaged.append(self.intact.pop(0))

    def _checked(self, checkpoint: Checkpoint) -> Progress:
        progress, settings = checkpoint.progress(), self.config.settings()
        StoredTensors(checkpoint.tensors)
        changes = check_changes(checkpoint, settings, self.model)
        if not check_experiment(checkpoint, settings, self.data, self.config.checkpointing.allowed_changes):
            logger.info("The training data is new, so the run starts at its first prompt.")
            progress = replace(progress, consumed_samples=0, current_epoch=0)
        if progress.validation not in (None, self.validation):
            changes.append(f"the validation data: {progress.validation} -> {self.validation}")
        if changes:
            logger.info("Changed since %s was saved:\n  %s", checkpoint.folder, "\n  ".join(changes))
        return replace(progress, data=self.data, validation=self.validation)


def limit_reached(config: Config, inputs: Inputs, start: Progress, dumped: DumpedBatches | None) -> str | None:
    """The key that leaves a resumed run nothing to do, if one does."""
    if not (start.total_steps and start.is_complete):
        return None
    validator = Validator.of(config, inputs, Engines([]), Timer())
    limits = {
        "grpo.max_num_steps": start.total_steps >= config.grpo.max_num_steps,
        "grpo.max_num_epochs": not (dumped or inputs.prompts.remaining),
        "grpo.stop_at_validation_threshold": validator.is_good_enough(start.metrics or {}),
        "the last step in grpo.rollout_dumps.read_dir": dumped and dumped.exhausted,
    }
    return next((key for key, is_reached in limits.items() if is_reached), None)


def run_id_in(folder: Path, name: str = "run.json") -> str | None:
    identity = Identity.read(folder, name)
    return identity.wandb_id if identity else None


def set_other_logs_aside(log_dir: Path, start: Progress) -> None:
    """Another run may have used the log folder since the save. Its steps make way for this run's own."""
    if not start.run_id or run_id_in(log_dir) in (None, start.run_id):
        return
    aside = new_launch_folder(log_dir, "earlier")
    for name in (name for name in _RUN_FILES if (log_dir / name).exists()):
        (log_dir / name).rename(aside / f"earlier_{name}")
    logger.info("%s held another run's metrics, which are now in %s.", log_dir, aside)
    ours = (path for path in log_dir.glob("*/earlier_run.json") if run_id_in(path.parent, path.name) == start.run_id)
    if kept := max(ours, key=lambda path: path.stat().st_mtime, default=None):
        for name in (name for name in _RUN_FILES if kept.with_name(f"earlier_{name}").exists()):
            shutil.copy(kept.with_name(f"earlier_{name}"), log_dir / name)
        logger.info("This run's own are back from %s.", kept.parent)
