"""Models that a recipe names by an earlier run's checkpoint folder, and the step that each of them means."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash
import yaml

from nemo_rl.config.paths import locate
from nemo_rl.config.schema import Config
from nemo_rl.config.schema.distillation import TEACHERS
from nemo_rl.config.secrets import as_if_stored_now, with_references
from nemo_rl.config.tree import Tree, walk

MODEL_NAME = "policy.model_name"
MODEL_CHECKSUM = "policy.model_checksum"
INDEX_IN_A_STEP = Path("policy/weights/iter_0000000/index.jsonl")
STEP = re.compile(r"step_\d+")
_NAMES_A_MODEL = re.compile(rf".+\.(model_name|tokenizer[._]name)|{re.escape(TEACHERS)}\..+")


def steps_in(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    return sorted((path for path in run.glob("step_*") if STEP.fullmatch(path.name)), key=lambda p: int(p.name[5:]))


def step_at(name: str) -> Path | None:
    """The checkpoint at `name`, or the newest one of the run there. None for any other model."""
    folder = locate(name)
    if not folder.is_dir() or (folder / "config.json").exists():
        return None
    if STEP.fullmatch(folder.name) or (folder / "training_info.json").exists() or (folder / "policy/weights").is_dir():
        return folder
    return next(reversed(steps_in(folder)), None)


def named_models(config: Config) -> Iterator[tuple[str, str]]:
    """Every model and tokenizer that the recipe names, with its key."""
    for key, name in walk(config.model_dump(exclude_unset=True)):
        if isinstance(name, str) and _NAMES_A_MODEL.fullmatch(key):
            yield key, name


def checksum_of(step: Path) -> str | None:
    """The index has a checksum of every block, so its own stands for the weights. None if it is missing."""
    index = step / INDEX_IN_A_STEP
    return f"xxh3:{xxhash.xxh3_64_hexdigest(index.read_bytes())}" if index.is_file() else None


def with_steps_pinned(config: Config, tree: Tree) -> Config:
    """Replaces a run's folder by one of its steps, and lets a checkpoint overrule an inherited `random_init`."""
    steps = {key: (name, step) for key, name in named_models(config) if (step := step_at(name))}
    if not steps:
        return config
    began_with = _settings_at_the_start(config)
    values = dict(walk(config.model_dump(exclude_unset=True)))
    changes: dict[str, Any] = {}
    for key, (name, step) in steps.items():
        if step != locate(name):  # the earlier run may have trained on since this one began
            then = str(Path(name) / Path(str(began_with.get(key))).name)
            changes[key] = then if with_references(then) == began_with.get(key) else str(Path(name) / step.name)
        switch = key.removesuffix("model_name") + "random_init"
        if values.get(switch) and _layer(tree, switch) < _layer(tree, key):
            changes[switch] = False
    if MODEL_NAME in steps and not config.policy.model_checksum:
        name = changes.get(MODEL_NAME, config.policy.model_name)
        is_the_same = with_references(name) == began_with.get(MODEL_NAME)
        changes[MODEL_CHECKSUM] = began_with.get(MODEL_CHECKSUM) if is_the_same else checksum_of(locate(name))
    return config.changed(changes)


def _layer(tree: Tree, key: str) -> int:
    """A critic's key that is left out follows the policy's."""
    return tree.last_layer(key if key in tree.origins else re.sub(r"^value\.", "policy.", key))


def _settings_at_the_start(config: Config) -> dict[str, Any]:
    """What this run's own checkpoints, or a new branch's parent, have saved. Empty for a new run."""
    saving = config.checkpointing
    own = steps_in(Path(saving.checkpoint_dir).expanduser()) if saving.enabled else []
    parent = step_at(saving.resume_from) if saving.resume_from else None
    for checkpoint in [*reversed(own), *filter(None, [parent])]:
        with contextlib.suppress(OSError, ValueError, TypeError, yaml.YAMLError):  # the resume reports damage
            return dict(walk(as_if_stored_now(dict(yaml.safe_load((checkpoint / "config.yaml").read_bytes())))))
    return {}
