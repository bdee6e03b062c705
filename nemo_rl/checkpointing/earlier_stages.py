"""The checks on earlier runs' checkpoints that a recipe names as models. They are only ever read."""

from collections.abc import Iterator

from nemo_rl.checkpointing.branch import shared_folders
from nemo_rl.checkpointing.changes import check_algorithm
from nemo_rl.checkpointing.checkpoint import Checkpoint
from nemo_rl.checkpointing.model_files import check_model_files
from nemo_rl.checkpointing.store import CheckpointStore
from nemo_rl.config import Config
from nemo_rl.config.earlier_runs import MODEL_CHECKSUM, MODEL_NAME, checksum_of, named_models, step_at
from nemo_rl.config.paths import locate
from nemo_rl.config.problems import Problem, RecipeError
from nemo_rl.errors import UserError
from nemo_rl.models.saved import find_saved


def earlier_stage_problems(config: Config, trains: bool) -> Iterator[Problem]:
    yield from _other_weights(config)
    yield from _other_stage_in_own_folder(config) if trains and config.checkpointing.enabled else ()
    keys: dict[str, str] = {}
    for key, name in named_models(config):
        keys.setdefault(name, key)
    for name, key in keys.items():
        try:
            if saved := find_saved(name, key):
                Checkpoint(saved.folder).progress()  # it may be of a later release, or NVIDIA's
                for stage in saved.lineage():
                    check_model_files(checkpoint := Checkpoint(stage.folder))
                    stage.check_tensors()
                    yield from _written_folders(config, key, checkpoint) if trains else ()
        except RecipeError as error:
            yield from (Problem(key, problem.cause, problem.remedy) for problem in error.problems)
        except UserError as error:
            cause, _, remedy = str(error).partition("\n  ")
            yield Problem(key, cause, remedy or "Name another step.")


def _other_stage_in_own_folder(config: Config) -> Iterator[Problem]:
    """A recipe that was copied from the stage before it may still save in that stage's folder."""
    saved = CheckpointStore(config.checkpointing).newest_first()
    is_read = any(
        (step := step_at(name)) and step.resolve() in [own.folder for own in saved] for _, name in named_models(config)
    )
    if saved and not is_read and not saved[0].is_foreign():  # those two have messages of their own
        try:
            check_algorithm(saved[0], config.algorithm)
        except RecipeError as error:
            yield from error.problems
        except UserError:  # the resume skips a damaged checkpoint
            return


def _other_weights(config: Config) -> Iterator[Problem]:
    name, expected = config.policy.model_name, config.policy.model_checksum
    if not expected or not locate(name).exists():
        return
    if not (step := step_at(name)):
        yield Problem(MODEL_CHECKSUM, f"{name} is no checkpoint.", "Remove it.", fixes=({MODEL_CHECKSUM: None},))
    elif checksum_of(step) not in (None, expected):
        cause = f"{name} no longer holds the weights that this run began with, whose checksum is {expected}."
        remedy = f"Put them back, or start anew with another checkpointing.checkpoint_dir and no {MODEL_CHECKSUM}."
        yield Problem(MODEL_NAME, cause, remedy)


def _written_folders(config: Config, named_by: str, checkpoint: Checkpoint) -> Iterator[Problem]:
    for key, folder in shared_folders(config, checkpoint):
        cause = f"{folder} belongs to the run that {named_by} reads, and a run never writes to an earlier one."
        fix = {key: f"{config.at(key).rstrip('/')}-next"}
        yield Problem(key, cause, "Give this run a folder of its own.", (named_by,), (fix,))
