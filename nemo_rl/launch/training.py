"""A recipe as a job: what `nemo-rl submit` checks, snapshots and sends."""

import json
import logging
import os
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from nemo_rl.config import Config
from nemo_rl.config.files import FLATTENED, read_recipe
from nemo_rl.config.paths import find_recipe
from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.config.tree import walk
from nemo_rl.errors import UserError
from nemo_rl.launch.job import Job, check_job, submit
from nemo_rl.launch.job_paths import paths_of, snapshot_path
from nemo_rl.launch.launcher import launcher_for
from nemo_rl.launch.site import Site, minutes_of, refuse_secret
from nemo_rl.launch.snapshot import kept_if_sent, next_folder, snapshot_package
from nemo_rl.launch.sweep import digest
from nemo_rl.launch.user_code import UserFunction, find_functions, moved_overrides
from nemo_rl.planning.plan import segment_problems
from nemo_rl.tracking.status import read_state

logger = logging.getLogger(__name__)

RECORD, FORMAT_VERSION = "submission.json", 1
_PREPARE_TIME = "12:00:00"


@dataclass(frozen=True)
class Training:
    job: Job
    recipe: Path
    log_dir: Path  # on this machine
    functions: dict[Path, UserFunction]  # by their folder in the snapshot

    def snapshot(self) -> None:
        folder = self.job.folder
        snapshot_package(folder)
        for destination, function in self.functions.items():
            function.copy_to(destination)
        # The parents are merged in and nothing is resolved, so overrides and ${oc.env:...} act in the job as here.
        frozen = yaml.dump({FLATTENED: True} | read_recipe(self.recipe).values, Dumper=_Dumper, sort_keys=False)
        (folder / "recipe.yaml").write_text(frozen)

    def send(self, site: Site) -> list[str]:
        record = {"format_version": FORMAT_VERSION, "folder": str(self.job.folder), "time": time.time()}
        with kept_if_sent(self.job.folder, self.log_dir):
            self.snapshot()
            ids = submit(self.job, site)
        (self.log_dir / RECORD).write_text(json.dumps(record))
        return ids


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """The text 1e-6 must not come back as a number."""
        return self.represent_scalar("tag:yaml.org,2002:str", data, '"' if data[:1] in "+-0123456789" else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def plan_training(
    recipe: str, overrides: Sequence[str], config: Config, site: Site, name: str | None, runs: int, requeues: int | None
) -> Training:
    """Checks the submission and describes it, without writing anything."""
    if not site.time:
        raise UserError("The job has no time limit.\n  Give --time, or set `time` in the site profile.")
    saves, cluster = config.checkpointing.enabled, config.cluster
    if not saves and runs > 1:
        raise refuse("checkpointing.enabled", "Each job of a chain would start from step 1.", "Set it to true.")
    if problems := list(segment_problems(cluster)):
        raise RecipeError(problems)

    path = find_recipe(recipe)
    for key, value in walk(read_recipe(path).values):  # the snapshot holds it as it was typed
        refuse_secret(f"{path}: {key}", value, key)
    log_dir = Path(config.logger.log_dir).expanduser().resolve()
    # Jobs of one name run one at a time, which is right exactly when they share a log folder.
    name = name or f"{path.stem}-{digest(str(log_dir))}"
    folder = next_folder(site, name)
    functions, copies, moved = {}, dict[Path, Path](), dict[str, str]()
    for function in find_functions(config):
        # Losses and other functions go in a reward-N folder too, which is the name that users know.
        copy = copies.setdefault(function.root, folder / f"reward-{len(copies) + 1}")
        functions[copy] = function
        moved |= {function.key: f"{copy}/{function.in_root}"} if function.in_root else {}
    overrides = [*overrides, *moved_overrides(config, moved)]
    job = Job(
        name=name,
        command=shlex.join(["nemo-rl", "train", "--config", str(folder / "recipe.yaml"), "--", *overrides]),
        nodes=cluster.num_nodes,
        gpus_per_node=cluster.gpus_per_node,
        minutes=minutes_of(site.time),
        folder=folder,
        workdir=Path.cwd(),
        snapshots=(folder, *functions),
        runs=runs,
        requeues=(Job.requeues if saves else 0) if requeues is None else requeues,
        segment_size=cluster.segment_size,
    )
    launcher = launcher_for(site)
    check_job(job, site)
    launcher.check(config)
    job = launcher.fitted(job, [*paths_of(config, os.environ | site.env, job.workdir), snapshot_path(folder)])
    for function in functions.values():
        linked = [entry for entry in function.entries if entry.suffix != ".py"]
        if linked and not launcher.sees(job, function.root):
            advice = f"If it reads files such as {linked[0].name}, the nodes need {function.root} too."
            logger.warning("%s: the container has only the Python files of its folder. %s", function.key, advice)
    return Training(job, path, launcher.log_dir_here(job, config.logger.log_dir), functions)


def prepare_on_cluster(recipe: str, overrides: Sequence[str], config: Config, site: Site, checksums: bool) -> None:
    """Runs `nemo-rl prepare` on one node without GPUs."""
    online = {name: value for name, value in site.env.items() if not name.endswith("_OFFLINE")}
    site = site.model_copy(update={"time": _PREPARE_TIME, "env": online})
    training = plan_training(recipe, overrides, config, site, f"prepare-{find_recipe(recipe).stem}", 1, 0)
    _, _, *arguments = shlex.split(training.job.command)
    command = shlex.join(["nemo-rl", "prepare", "--on-node", *["--no-checksums"] * (not checksums), *arguments])
    job, launcher = replace(training.job, command=command, nodes=1, gpus_per_node=0), launcher_for(site)
    launcher.require()
    with kept_if_sent(job.folder):
        training.snapshot()
        launcher.prepare(job)


def submitted_folder(log_dir: Path) -> Path | None:
    """The folder of the run's latest submission."""
    return read_state(log_dir / RECORD, FORMAT_VERSION, "submission", lambda record: Path(record["folder"]))


def submitted_at(log_dir: Path) -> float:
    """The time of that submission, or 0 if it is not known."""
    return read_state(log_dir / RECORD, FORMAT_VERSION, "submission", lambda record: float(record.get("time", 0))) or 0
