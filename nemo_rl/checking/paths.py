"""The files that a recipe reads, and the folders that it writes."""

from collections.abc import Iterator
from pathlib import Path

from nemo_rl.checkpointing.branch import RESUME_FROM, branch_problems, needs_parent
from nemo_rl.checkpointing.checkpoint import HOW_TO_CARRY_OVER, Checkpoint
from nemo_rl.checkpointing.earlier_stages import earlier_stage_problems
from nemo_rl.checkpointing.store import CheckpointStore
from nemo_rl.config import Config
from nemo_rl.config.paths import before_wildcards, files_at, is_glob, locate
from nemo_rl.config.problems import Problem
from nemo_rl.data.files import SUFFIXES
from nemo_rl.models.hub import may_be_on_the_hub


def path_problems(config: Config, trains: bool) -> Iterator[Problem]:
    for key, name in _missing_files(config, trains):
        if not _may_be_elsewhere(name):
            kind = "folder" if key.endswith(("_from", "_dir")) else "file"
            yield Problem(key, f"There is no {kind} {name}.", "Give a path from the folder that you run in.")
    saves = trains and config.checkpointing.enabled
    for key in ["logger.log_dir", *["checkpointing.checkpoint_dir"] * saves]:
        if not (found := nearest_existing(Path(config.at(key)).expanduser().resolve())).is_dir():
            yield Problem(key, f"{found} is a file, not a folder.", "Choose another folder.")
    store, key = CheckpointStore(config.checkpointing), "checkpointing.checkpoint_dir"
    root = store.root
    yield from store.folder_problems() if saves else ()
    if saves and any(Checkpoint(folder).is_foreign() for folder in root.glob("*step_*")):
        cause = f"Refused: NVIDIA's NeMo-RL wrote {root}, and its checkpoints cannot be read. It is left as it is."
        yield Problem(key, cause, HOW_TO_CARRY_OVER, fixes=({key: f"{root}-new"},))
    if trains and not _parent_may_be_elsewhere(config):
        yield from branch_problems(config)
    yield from earlier_stage_problems(config, trains)


def unseen_files(config: Config) -> Iterator[Problem]:
    for key, name in _missing_files(config):
        if _may_be_elsewhere(name):
            yield Problem(key, f"This machine has no {_folder_of(name)}.", "Make sure that the job's nodes have it.")
    for key, name in config.agent_scripts().items():
        if not Path(name).is_file():  # the command may look for it elsewhere
            yield Problem(key.rpartition(".")[0], f"There is no file {name}.", "Commands start in the run's folder.")
    if _parent_may_be_elsewhere(config):
        cause = f"This machine has no {config.checkpointing.resume_from}."
        yield Problem(RESUME_FROM, cause, "Make sure that the job's nodes have it.")


def nearest_existing(path: Path) -> Path:
    return next(filter(Path.exists, (path, *path.parents)))


def _missing_files(config: Config, trains: bool = True) -> Iterator[tuple[str, str]]:
    names = {f"{key}.data_path": source.data_path for key, source in config.data.sources_in_use(trains)}
    names |= {key: path.rpartition(":")[0] for key, path in config.functions().items()}
    names["policy.tokenizer.chat_template"] = config.policy.tokenizer.chat_template
    for key, name in names.items():
        is_a_glob = name and key.endswith("data_path") and is_glob(name)
        if name and (is_a_glob or name.lower().endswith((*SUFFIXES, ".py", ".jinja"))) and not files_at(name):
            yield key, name
    peft, dumps = config.policy.megatron_cfg.peft, config.at("grpo.rollout_dumps.read_dir")
    if peft.enabled and (name := peft.restore_from) and not may_be_on_the_hub(name) and not locate(name).is_dir():
        yield "policy.megatron_cfg.peft.restore_from", name
    if dumps and not Path(dumps).expanduser().is_dir():
        yield "grpo.rollout_dumps.read_dir", dumps


def _may_be_elsewhere(name: str) -> bool:
    """A laptop lacks the cluster's folders. A file that is missing from a folder which it has is a mistake."""
    return Path(name).is_absolute() and not _folder_of(name).exists()


def _parent_may_be_elsewhere(config: Config) -> bool:
    return needs_parent(config) and _may_be_elsewhere(str(config.checkpointing.resume_from))


def _folder_of(name: str) -> Path:
    return Path(before_wildcards(name)) if is_glob(name) else Path(name).parent
