"""Suite scripts as jobs of the site profile's launcher."""

import logging
import shlex
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from nemo_rl.errors import RunError, UserError
from nemo_rl.launch.job import Job, submit
from nemo_rl.launch.job_paths import JobPath, snapshot_path
from nemo_rl.launch.launcher import launcher_for, launcher_of, submitted_jobs
from nemo_rl.launch.site import Site
from nemo_rl.launch.snapshot import next_folder, snapshot_checkout
from nemo_rl.suites.lists import Suite
from nemo_rl.suites.manifest import OUTPUT
from nemo_rl.suites.mounts import checked_site, recipe_paths
from nemo_rl.suites.scripts import Script

logger = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 60
_MAX_FAILED_QUERIES = 15
# A script that stops short exits with 1, and `nemo-rl node` starts the next run only after a 0.
_IN_A_CHAIN = 'bash "$@" || [[ -e $NEMO_RL_JOB_DIR/saved && ! -e $NEMO_RL_JOB_DIR/finished ]]'


def path_in_checkout(root: Path, script: Script) -> Path:
    path = script.path.parent.resolve() / script.path.name
    if not path.is_relative_to(root):
        raise UserError(f"{script.path}: outside {root}, so a snapshot would lack it.\n  Move it into the checkout.")
    return path.relative_to(root)


def job_of(
    script: Script, copy: Path, overrides: Sequence[str], site: Site, snapshot: Path, folder: Path, **variables: str
) -> Job:
    """The job that runs `copy`, which is the script in the snapshot. `folder` gets the job's logs."""
    if not copy.exists():
        raise UserError(f"{script.path}: git ignores it, so the snapshot lacks it.\n  Add it with `git add --force`.")
    # Left alone, `uv run` would install everything again in the snapshot, on a node that may have no network.
    env = {"UV_NO_SYNC": "1"}
    if site.python or (site.launcher == "slurm" and not site.container):  # an image names its own
        env["UV_PROJECT_ENVIRONMENT"] = str(Path(site.python).parent.parent) if site.python else sys.prefix
    shell = ["bash", "-c", _IN_A_CHAIN, "chain"] if script.runs > 1 and site.launcher != "slurm" else ["bash"]
    job = Job(
        name=script.name,
        command=shlex.join([*shell, str(copy), *overrides]),
        nodes=script.nodes,
        gpus_per_node=script.gpus_per_node,
        minutes=script.minutes,
        folder=folder,
        workdir=snapshot,
        snapshots=(snapshot,),
        runs=script.runs,
        segment_size=script.segment_size,
        comment=script.comment,
        env=env | site.env | variables,
    )
    return launcher_for(site).fitted(job, [])


def checked_sites(root: Path, suite: Suite, overrides: Sequence[str], site: Site, output: Path) -> dict[Script, Site]:
    """Refuses the suite, before anything is written, if the nodes cannot reach what one of its scripts needs."""
    launcher, snapshot = launcher_for(site), next_folder(site, suite.name)
    if not launcher.shares_files:
        raise UserError(
            "A suite's results are read from the nodes' files, and by the site profile this machine lacks them.\n"
            "  Run it where the volume is mounted, with `shared: true` in the profile's kubernetes section."
        )
    launcher.require()
    if site.launcher == "slurm":
        how = "{} to `mounts` in the site profile"
        return {script: checked_site(root, script, snapshot, overrides, site, how) for script in suite.scripts}
    folders = [snapshot_path(snapshot), JobPath("--output", str(output.resolve()), is_written=True)]
    sites = {}
    for script in suite.scripts:
        # A relative path leads into the snapshot.
        paths = [path for path in recipe_paths(root, script, overrides, site) if path.name.startswith(("/", "~"))]
        bare = Job(script.name, "", script.nodes, script.gpus_per_node, script.minutes, snapshot, snapshot, ())
        sites[script] = site.model_copy(update={"env": dict(launcher.fitted(bare, folders + paths).env)})
    return sites


def submit_suite(
    root: Path, suite: Suite, folder: Path, overrides: Sequence[str], sites: Mapping[Script, Site]
) -> list[str]:
    """Submits every script that the cluster takes, and returns the names of those that it refused."""
    snapshot = next_folder(sites[suite.scripts[0]], suite.name)
    snapshot_checkout(root, snapshot)
    refused = []
    for script, site in sites.items():
        exp_dir = folder / script.name
        try:
            copy = snapshot / path_in_checkout(root, script)
            job = job_of(script, copy, overrides, site, snapshot, exp_dir, EXP_NAME=script.name, EXP_DIR=str(exp_dir))
            logger.info("Submitted %s as job %s.", script.name, ", ".join(submit(job, site)))
        except (UserError, RunError) as error:
            logger.warning("%s was not submitted: %s", script.name, error)
            (exp_dir / OUTPUT).write_text(f"{error}\n")
            refused.append(script.name)
    if not any(submitted_jobs(folder / script.name) for script in sites):
        shutil.rmtree(snapshot)
    return refused


def active_jobs(folders: Sequence[Path]) -> list[str]:
    return [job for folder in folders for job, state in launcher_of(folder).states(folder).items() if state.active]


def wait_for(folders: Sequence[Path]) -> None:
    """Waits until the folders' jobs have ended, even through a restart of the cluster's controller."""
    started = time.monotonic()
    failed_queries = 0
    while True:
        try:
            if not active_jobs(folders):
                return
            failed_queries = 0
        except RunError as error:
            failed_queries += 1
            if failed_queries > _MAX_FAILED_QUERIES:
                raise
            logger.warning("%s", error)
        pause = _LONGEST_PAUSE_SECONDS if failed_queries else 1 + (time.monotonic() - started) / 20
        time.sleep(min(pause, _LONGEST_PAUSE_SECONDS))
