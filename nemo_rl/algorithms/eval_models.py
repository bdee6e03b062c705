"""Which models an eval scores, and what it calls them."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.checkpointing.checkpoint import Checkpoint
from nemo_rl.checkpointing.store import find_checkpoint
from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.data_names import MAX_NAME, fit_for_a_metric
from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)

_BASE = "base"


@dataclass(frozen=True)
class EvalModel:
    name: str
    checkpoint: Checkpoint | None  # None: the weights that the recipe starts from

    @property
    def tensors(self) -> Path | None:
        return self.checkpoint.tensors if self.checkpoint else None

    def weights(self, config: Config) -> str:
        return str(self.checkpoint.folder if self.checkpoint else config.settings()["policy"]["model_name"])


def eval_models(config: Config, paths: Sequence[Path], base: bool, best: bool) -> list[EvalModel]:
    """The base comes first, since the others are compared with the first."""
    peft = config.policy.megatron_cfg.peft
    if config.policy.random_init and not (paths or base or (peft.enabled and peft.restore_from)):
        remedy = "Name a checkpoint with --checkpoint. For the weights in policy.model_name, set this to false."
        raise refuse("policy.random_init", "There are no stored weights to score.", remedy)
    runs = [path for path in paths if not (path / "training_info.json").exists()]
    if best and not runs:
        raise UserError("--best picks a step of a run.\n  Name the run's checkpoint_dir with --checkpoint.")
    checkpoints = [find_checkpoint(path, best=best and path in runs) for path in paths]
    for checkpoint, count in Counter(checkpoints).items():
        if count > 1:
            raise UserError(f"--checkpoint leads to {checkpoint.folder} {count} times.\n  Name it once.")
        if base:
            _warn_of_another_base(config, checkpoint)
    names = _short_names([checkpoint.folder for checkpoint in checkpoints])
    return [EvalModel(_BASE, None)] * (base or not paths) + list(map(EvalModel, names, checkpoints))


def _warn_of_another_base(config: Config, checkpoint: Checkpoint) -> None:
    theirs, ours = checkpoint.settings(), config.settings()
    keys = [("policy", "model_name"), ("policy", "random_init"), *[("grpo", "seed")] * config.policy.random_init]
    for section, key in keys:
        if (value := theirs.get(section, {}).get(key, ours[section][key])) != ours[section][key]:
            logger.warning(
                "%s did not start from this base: it has %s.%s = %s.", checkpoint.folder, section, key, value
            )


def _short_names(folders: Sequence[Path]) -> list[str]:
    """Each folder's name, after those of its parents that the others do not share."""
    names = []
    for folder in folders:
        own = [part for part in folder.parent.parts if not all(part in other.parts for other in folders)]
        names.append(fit_for_a_metric("-".join([*own, folder.name])[-MAX_NAME:]) or "model")
    is_clear = len({_BASE, *names}) > len(names)
    return names if is_clear else [f"{number}-{name}" for number, name in enumerate(names, 1)]
