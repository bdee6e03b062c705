"""Suite scripts as Slurm jobs."""

import logging
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from nemo_rl.errors import RunError, UserError
from nemo_rl.launch.job import Job, submit
from nemo_rl.launch.queue import job_states
from nemo_rl.launch.site import Site
from nemo_rl.launch.snapshot import next_folder, snapshot_checkout
from nemo_rl.suites.lists import Suite
from nemo_rl.suites.manifest import OUTPUT
from nemo_rl.suites.mounts import checked_site
from nemo_rl.suites.scripts import Script

logger = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 60
_MOST_SILENCES = 15


def inside(root: Path, script: Script) -> Path:
    path = script.path.parent.resolve() / script.path.name
    if not path.is_relative_to(root):
        raise UserError(f"{script.path}: outside {root}, so a snapshot would lack it.\n  Move it into the checkout.")
    return path.relative_to(root)


def job_of(script: Script, copy: Path, code: Path, folder: Path, arguments: Sequence[str], site: Site) -> Job:
    """`copy` is the script in the snapshot `code`."""
    if not copy.exists():
        raise UserError(f"{script.path}: git ignores it, so the snapshot lacks it.\n  Add it with `git add --force`.")
    # Left alone, `uv run` would install everything again in the snapshot, on a node that may have no network.
    env = {"UV_NO_SYNC": "1"}
    if site.python or not site.container:
        env["UV_PROJECT_ENVIRONMENT"] = str(Path(site.python).parent.parent) if site.python else sys.prefix
    return Job(
        name=script.name,
        command=shlex.join(["bash", str(copy), *arguments]),
        nodes=script.nodes,
        gpus_per_node=script.gpus_per_node,
        minutes=script.minutes,
        folder=folder,
        workdir=code,
        code=(code,),
        runs=script.runs,
        segment_size=script.segment_size,
        env=env | site.env,
    )


def site_of(script: Script, site: Site) -> Site:
    comment = (f"--comment={script.comment}",) if script.comment else ()
    return site.model_copy(update={"sbatch": site.sbatch + comment})


def checked_sites(root: Path, suite: Suite, overrides: Sequence[str], site: Site) -> dict[Script, Site]:
    """It writes nothing."""
    code, how = next_folder(site, suite.name), "{} to `mounts` in the site profile"
    return {script: checked_site(root, script, code, overrides, site, how) for script in suite.scripts}


def submit_suite(
    root: Path, suite: Suite, folder: Path, overrides: Sequence[str], sites: Mapping[Script, Site]
) -> list[str]:
    """The scripts that Slurm refused. One that it refuses does not cost the others their night."""
    code, refused = next_folder(sites[suite.scripts[0]], suite.name), []
    snapshot_checkout(root, code)
    for script in suite.scripts:
        own, site = folder / script.name, sites[script]
        env = site.env | {"EXP_NAME": script.name, "EXP_DIR": str(own)}
        place = site_of(script, site).model_copy(update={"env": env})
        try:
            ids = submit(job_of(script, code / inside(root, script), code, own, overrides, place), place)
            logger.info("Submitted %s as job %s.", script.name, ", ".join(ids))
        except (UserError, RunError) as error:
            logger.warning("%s was not submitted: %s", script.name, error)
            (own / OUTPUT).write_text(f"{error}\n")
            refused.append(script.name)
    return refused


def active_jobs(folders: Sequence[Path]) -> list[str]:
    ids = [job for folder in folders if (folder / "jobs").exists() for job in (folder / "jobs").read_text().split()]
    return [job for job, state in job_states(ids).items() if state.active]


def wait_for(folders: Sequence[Path]) -> None:
    """Outlasts a restart of Slurm's controller."""
    started, silences = time.monotonic(), 0
    while True:
        try:
            if not active_jobs(folders):
                return
            silences = 0
        except RunError as error:
            silences += 1
            if silences > _MOST_SILENCES:
                raise
            logger.warning("%s", error)
        pause = _LONGEST_PAUSE_SECONDS if silences else 1 + (time.monotonic() - started) / 20
        time.sleep(min(pause, _LONGEST_PAUSE_SECONDS))
