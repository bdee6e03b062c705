"""What a run would resume from, and whether it may. All of it is known before a worker starts."""

import hashlib
import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nemo_rl.checkpointing.branch import CHANGE_IT_BACK, RESUME_FROM, as_branch_of, find_parent, with_parent_of
from nemo_rl.checkpointing.changes import changes_since, check_changes, check_model
from nemo_rl.checkpointing.checkpoint import Checkpoint, Progress
from nemo_rl.checkpointing.experiment import check_experiment, check_finished, data_change
from nemo_rl.checkpointing.store import CheckpointStore
from nemo_rl.checkpointing.tensors import DamagedCheckpoint, StoredTensors
from nemo_rl.config import Config
from nemo_rl.config.import_paths import code_checksums
from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.data.examples import Example
from nemo_rl.models.model import Model
from nemo_rl.policy.critic.group import Critic
from nemo_rl.policy.group import Policy
from nemo_rl.tracking.identity import Identity
from nemo_rl.tracking.phases import phase
from nemo_rl.tracking.tracker import new_launch_folder

logger = logging.getLogger(__name__)

_SAMPLED_ROWS = 64
_RUN_FILES = ("metrics.jsonl", "run.json")
_OF_EVERY_BRANCH = ("checkpointing.resume_", "checkpointing.branched_from", "checkpointing.checkpoint_dir", "logger.")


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
    settings: dict[str, Any]  # as they are logged and saved, with a branch's record of its parent
    parent: Checkpoint | None  # where a branch starts, until it has a checkpoint of its own
    intact: list[Checkpoint] = field(default_factory=list)
    damaged: list[Checkpoint] = field(default_factory=list)
    start: Progress = field(default_factory=Progress)  # where the run goes on

    @classmethod
    def find(cls, config: Config, model: Model, data: str, validation: str | None = None) -> "ResumeCandidates":
        """`data` and `validation` are fingerprints."""
        start = Progress(data=data, validation=validation, code=code_checksums(config.functions().values()) or None)
        store = CheckpointStore(config.checkpointing)
        found = cls(config, model, data, validation, store, config.settings(), find_parent(config), start=start)
        if found.parent:
            try:
                found.start = found._branch_off(found.parent)
            except DamagedCheckpoint as error:
                raise _unreadable_parent(error) from None
        elif config.checkpointing.enabled:
            found.intact = store.newest_first()
            found._choose()
        return found

    @property
    def chosen(self) -> Checkpoint | None:
        """The checkpoint to load. Without one, the run starts at step 0."""
        return self.parent or next(iter(self.intact), None)

    async def load_into(self, policy: Policy) -> None:
        """Some damage shows only now, and the next older checkpoint then takes over."""
        with_optimizer = not self.parent or self.config.checkpointing.resume_optimizer
        while chosen := self.chosen:
            try:
                with phase(f"loading the checkpoint {chosen.folder}"):
                    if self.config.ppo:
                        await Critic(policy).load(chosen.critic_tensors, with_optimizer)
                    return await policy.load(chosen.tensors, self.start.optimizer_updates, with_optimizer)
            except DamagedCheckpoint as error:
                if self.parent:  # another of its steps would make another experiment
                    raise _unreadable_parent(error) from None
                self._skip(error)
                self._choose()

    def check_finished(self, limit: str) -> Checkpoint:
        """Refuses a run that `limit` leaves nothing to do, unless it is the run that finished in the result."""
        if self.parent:
            cause = f"Nothing would be trained: {self.parent.folder} has reached {limit}."
            raise refuse(RESUME_FROM, cause, f"A branch counts on from its parent, so raise {limit}.")
        check_finished(self.intact[0], self.settings, limit, self._edits(self.intact[0]))
        return self.intact[0]

    def _branch_off(self, parent: Checkpoint) -> Progress:
        saving = self.config.checkpointing
        self._check_tensors(parent)
        check_model(parent, self.settings, self.model, CHANGE_IT_BACK)
        self.settings = as_branch_of(parent, self.settings)
        # The parent's metrics stay behind: they may be of other rewards, and must not rank or end this run.
        progress = replace(parent.progress(), metrics=None, is_complete=True, run_id=None)
        changed = changes_since(parent, self.settings).items()
        changes = [f"{key}: {change}" for key, change in changed if not key.startswith(_OF_EVERY_BRANCH)]
        changes += self._edits(parent)
        logger.info("This run is a branch of %s. Changed: %s", parent.folder, "\n  ".join(["", *changes]) or "nothing.")

        # While a critic warms up, the policy has made no update yet.
        has_state = progress.optimizer_updates or (
            self.config.ppo and parent.settings()["checkpointing"]["save_optimizer"]
        )
        if not (saving.resume_optimizer and has_state):
            why = "the parent saved none" if saving.resume_optimizer else "checkpointing.resume_optimizer is false"
            logger.info("The optimizer's state is new, since %s.", why)
            progress = replace(progress, optimizer_updates=0)
        other_data = data_change(parent, self.settings, self.data)
        if other_data or not saving.resume_data_position:
            why = "the training data is new" if other_data else "checkpointing.resume_data_position is false"
            logger.info("The run starts at its first prompt, since %s.", why)
            progress = replace(progress, consumed_samples=0, current_epoch=0)
        message = "Its first step is %d, and the learning rate follows this recipe's schedule from that step on."
        logger.info(message, progress.total_steps + 1)
        if self.config.keeps_reference or self.config.dpo:
            logger.info("The reference model is still policy.model_name, and not the parent's checkpoint.")
        return replace(progress, data=self.data, validation=self.validation, code=self.start.code)

    def _check_tensors(self, checkpoint: Checkpoint) -> None:
        StoredTensors(checkpoint.tensors)
        if checkpoint.settings().get("ppo"):
            StoredTensors(checkpoint.critic_tensors)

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

    def _edits(self, checkpoint: Checkpoint) -> list[str]:
        before, now = checkpoint.progress().code or {}, self.start.code or {}
        return [f"the code in {name} has been edited" for name in now if before.get(name, now[name]) != now[name]]

    def _skip(self, error: DamagedCheckpoint) -> None:
        logger.warning("%s is damaged and is skipped: %s.", self.intact[0].folder.name, error)
        self.damaged.append(self.intact.pop(0))

    def _checked(self, checkpoint: Checkpoint) -> Progress:
        progress = checkpoint.progress()
        self.settings = settings = with_parent_of(checkpoint, self.config.settings())
        self._check_tensors(checkpoint)
        changes = check_changes(checkpoint, settings, self.model)
        if not check_experiment(checkpoint, settings, self.data, self.config.checkpointing.allowed_changes):
            logger.info("The training data is new, so the run starts at its first prompt.")
            progress = replace(progress, consumed_samples=0, current_epoch=0)
        changes += self._edits(checkpoint)
        if progress.validation not in (None, self.validation):
            changes.append(f"the validation data: {progress.validation} -> {self.validation}")
        if changes:
            logger.info("Changed since %s was saved:\n  %s", checkpoint.folder, "\n  ".join(changes))
        return replace(progress, data=self.data, validation=self.validation, code=self.start.code)


def _unreadable_parent(error: DamagedCheckpoint) -> RecipeError:
    remedy = "If the parent is still running, it may have deleted that step. Name another."
    return refuse(RESUME_FROM, f"The checkpoint is damaged: {error}.", remedy)


def run_id_in(folder: Path, name: str = "run.json") -> str | None:
    identity = Identity.read(folder, name)
    return identity.wandb_id if identity else None


def set_other_logs_aside(log_dir: Path, candidates: ResumeCandidates) -> None:
    """Another run may have used the log folder since the save, or before a branch. Its steps make way for our own."""
    start = candidates.start
    if not (start.run_id or candidates.parent) or run_id_in(log_dir) in (None, start.run_id):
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
