"""The paths that a job reads and writes, and the check that its container mounts them."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.checkpointing.branch import RESUME_FROM, needs_parent
from nemo_rl.config import Config
from nemo_rl.config.paths import before_wildcards
from nemo_rl.config.problems import Problem, RecipeError
from nemo_rl.data.sources import format_of
from nemo_rl.launch.container import Container
from nemo_rl.models.eagle import DRAFT_MODEL
from nemo_rl.models.hub import may_be_on_the_hub
from nemo_rl.models.saved import find_saved
from nemo_rl.planning.reward_models import reward_models_of
from nemo_rl.planning.teachers import teachers_of

HUB_CACHES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE")


@dataclass(frozen=True)
class JobPath:
    key: str
    name: str  # as the recipe gives it
    is_written: bool = False


def paths_of(config: Config, env: Mapping[str, str], here: Path) -> list[JobPath]:
    """A recipe's paths. An input that this machine lacks is left out: the Hub, the image or a mount may have it."""
    written = {
        "logger.log_dir": config.logger.log_dir,
        "checkpointing.checkpoint_dir": config.checkpointing.checkpoint_dir if config.checkpointing.enabled else None,
        "grpo.rollout_dumps.write_dir": config.at("grpo.rollout_dumps.write_dir"),
        "policy.generation.delta_refit.shared_dir": config.policy.generation.delta_refit.folder,
    }
    read = {"grpo.rollout_dumps.read_dir": config.at("grpo.rollout_dumps.read_dir")}
    if needs_parent(config):
        read[RESUME_FROM] = config.checkpointing.resume_from
    if (template := config.policy.tokenizer.chat_template) and template.endswith(".jinja"):
        read["policy.tokenizer.chat_template"] = template
    for key, source in config.data.sources("train") + config.data.sources("validation"):
        read |= {f"{key}.prompt_file": source.prompt_file, f"{key}.system_prompt_file": source.system_prompt_file}
    stored = {key: name for key, name in _models_and_data(config) if name and name != "bytes"}
    if any(may_be_on_the_hub(name) and not _exists(here, name) for name in stored.values()):
        read |= {name: env.get(name) for name in HUB_CACHES}
    return [
        *(JobPath(key, name, is_written=True) for key, name in written.items() if name),
        *(JobPath(key, name) for key, name in (stored | read).items() if name and _exists(here, name)),
    ]


def snapshot_path(snapshot: Path) -> JobPath:
    return JobPath("site profile: snapshots", str(snapshot), is_written=True)


def function_files(config: Config, here: Path) -> list[JobPath]:
    """The files of the user's rewards, losses and other functions, for a job that does not snapshot them."""
    return [
        JobPath(key, file)
        for key, function in config.functions().items()
        if ".py:" in function and _exists(here, file := function.rpartition(":")[0])
    ]


def _models_and_data(config: Config) -> Iterator[tuple[str, str | None]]:
    for teacher in [None, *teachers_of(config), *reward_models_of(config)]:
        policy = teacher.config if teacher else config.policy
        names: dict[str, str | None] = {"policy.model_name": policy.model_name}
        if policy.tokenizer.name != policy.model_name:
            names["policy.tokenizer.name"] = policy.tokenizer.name
        names |= _bases_of("policy.model_name", policy.model_name)
        yield from ((teacher.renamed(key) if teacher else key, name) for key, name in names.items())
    yield DRAFT_MODEL, config.policy.generation.draft_model
    if (peft := config.policy.megatron_cfg.peft).enabled:
        yield "policy.megatron_cfg.peft.restore_from", peft.restore_from
    if (critic := config.critic) and critic.model_name != config.policy.model_name:
        yield "value.model_name", critic.model_name
        yield from _bases_of("value.model_name", critic.model_name).items()
    if critic and critic.megatron_cfg.peft.enabled:
        yield "value.megatron_cfg.peft.restore_from", critic.megatron_cfg.peft.restore_from
    for key, source in config.data.sources("train") + config.data.sources("validation"):
        yield f"{key}.data_path", before_wildcards(source.data_path) if source.data_path else format_of(source).hub_name


def _bases_of(key: str, name: str) -> dict[str, str | None]:
    """An adapter's checkpoint needs its base, which may be another one."""
    stages = saved.lineage() if (saved := find_saved(name, key)) else []
    return {f"{key} (base {number} of its adapter)": stage.base_name for number, stage in enumerate(stages, start=1)}


def _exists(here: Path, name: str) -> bool:
    return os.path.exists(here / os.path.expanduser(name))  # noqa: PTH110, PTH111  # these never raise


def home_for(paths: Sequence[JobPath]) -> dict[str, str]:
    """The variable by which ray.sub keeps the meaning of `~`, since a container has another HOME."""
    return {"NEMO_RL_HOME": str(Path.home())} if any(path.name.startswith("~") for path in paths) else {}


def require_mounted(paths: Sequence[JobPath], container: Container, here: Path, workdir: Path, how: str) -> None:
    """A relative path starts from `here` now, and from `workdir` in the job. `how` has {} for the mount to add."""
    problems = []
    for path in paths:
        for name in _with_links(Path(path.name).expanduser(), here, path.is_written):
            inside = container.resolve(workdir / name)
            if cause := _mount_problem(container, inside, Path(os.path.realpath(here / name)), path.is_written):
                problems.append(Problem(path.key, cause, _remedy(inside, how)))
                break
    if problems:
        raise RecipeError(problems)


def _with_links(name: Path, here: Path, is_written: bool) -> list[Path]:
    """A model's folder in the Hub's cache holds only links, which lead out of it."""
    entries = [] if is_written else sorted((here / name).glob("*"))
    return [name, *(name / link.name for link in entries if link.is_symlink() and os.path.isfile(link))]  # noqa: PTH113


def _mount_problem(container: Container, inside: Path, meant: Path, is_written: bool) -> str | None:
    mount, found = container.mount_of(inside), container.on_host(inside)
    if mount is None or found is None:
        result = "what the job writes there would vanish with it" if is_written else "the job could not read it"
        return f"{inside} is not mounted in the container, so {result}."
    if found != meant and _exists(meant, ""):
        return f"In the container {inside} is {found}, and not this machine's {meant}."
    if is_written and mount.read_only:
        return f"{mount.target} is mounted read-only, and the job writes to {inside}."
    return None


def _remedy(inside: Path, how: str) -> str:
    # A mount's source must exist, and its name cannot hold a mount's separators.
    usable = (path for path in (inside, *inside.parents[:-1]) if not {",", ":"} & set(str(path)))
    folder = next(filter(os.path.isdir, usable), None)
    add = how.format(shlex.quote(f"{folder or inside}:{folder or inside}"))
    return f"Add {add}, or use another path." if folder else f"Make that folder and add {add}, or use another path."
