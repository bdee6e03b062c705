"""`tools/launch SCRIPT...`, which takes its options from the environment as NeMo-RL's does."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from nemo_rl.config.secrets import is_secret
from nemo_rl.errors import RunError, UserError
from nemo_rl.launch.job import Job, submit
from nemo_rl.launch.site import Site, load_site
from nemo_rl.launch.slurm import SlurmLauncher
from nemo_rl.launch.snapshot import kept_if_sent, next_folder, snapshot_checkout
from nemo_rl.suites.jobs import job_of, path_in_checkout, wait_for
from nemo_rl.suites.lists import find_checkout
from nemo_rl.suites.mounts import checked_site
from nemo_rl.suites.scripts import Script, read_script
from nemo_rl.suites.steps import run
from nemo_rl.suites.verdict import SuiteVerdict


def launch() -> None:
    paths = sys.argv[1:]
    dry_run = os.environ.get("DRYRUN") or "0"
    if not paths or paths[0].startswith("-"):
        raise UserError("Usage: tools/launch SCRIPT...\n  docs/suites.md lists the variables that it reads.")
    if dry_run not in ("0", "1", "2"):
        raise UserError(f"DRYRUN={dry_run}\n  Use 1 to print the cost, or 2 to make the snapshots too.")
    scripts = [read_script(Path(path)) for path in paths]
    for script in scripts:
        print(f"[INFO]: {int(script.gpu_hours)} GPU hours to run {script.path}")
    if dry_run != "1":
        site = _site()
        overrides = _words("EXTRA_SCRIPT_ARGS")
        sites = {script: _checked_site(script, site, overrides) for script in scripts}
        if dry_run == "0":
            SlurmLauncher(site).require()
        jobs = [_start(script, sites[script], overrides, submits=dry_run == "0") for script in scripts]
    print(f"[INFO]: Total GPU hours: {sum(int(script.gpu_hours) for script in scripts)}")
    if dry_run == "0" and _switch("WATCH"):
        _watch(jobs)


def _checked_site(script: Script, site: Site, overrides: list[str]) -> Site:
    script.require_runnable()
    root = find_checkout(script.path.parent)
    return checked_site(root, script, _snapshot_of(script, site), overrides, site, how="{} to MOUNTS")


def _snapshot_of(script: Script, site: Site) -> Path:
    snapshot = Path(site.snapshots).expanduser().resolve() / script.name
    return next_folder(site, script.name) if snapshot.exists() else snapshot  # it holds older code, and perhaps a run


def _start(script: Script, site: Site, overrides: list[str], submits: bool) -> Job:
    root = find_checkout(script.path.parent)
    snapshot = _snapshot_of(script, site)
    copy = snapshot / path_in_checkout(root, script)
    with kept_if_sent(snapshot):
        snapshot_checkout(root, snapshot)
        if _switch("IS_RELEASE"):
            commit = subprocess.run(["git", "-C", root, "rev-parse", "--short", "HEAD"], capture_output=True, text=True)
            name = f"logger.wandb.name={script.name}-{commit.stdout.strip()}"
            overrides = ["logger.wandb.project=nemo-rl-release", name, *overrides]
        job = job_of(script, copy, overrides, site, snapshot, folder=snapshot, EXP_DIR=str(copy.with_suffix("")))
        if submits:
            print(f"[INFO]: Submitted {script.name} as job {', '.join(submit(job, site))}, from {snapshot}")
        else:
            print(f"[INFO]: Submit {script.name} with {SlurmLauncher(site).write_script(job)}")
    return job


def _site() -> Site:
    given = {name.lower(): os.environ.get(name) or None for name in ("CONTAINER", "ACCOUNT", "PARTITION", "MOUNTS")}
    site = load_site(None, **given, gres=False if _switch("EXCLUDE_GRES") else None)
    if site.launcher != "slurm":
        remedy = "Use: nemo-rl suite run SUITE --submit --only NAME"
        raise UserError(f"tools/launch submits to Slurm, and the site profile is for {site.launcher}.\n  {remedy}")
    env = {name: os.environ[name] for name in ("HF_HOME", "HF_DATASETS_CACHE") if name in os.environ}
    for number, word in enumerate(_words("EXTRA_ENV"), start=1):
        found = re.fullmatch(r"([A-Za-z_]\w*)=(.*)", word, re.ASCII | re.DOTALL)
        if not found:
            raise UserError(f"EXTRA_ENV: word {number} is not NAME=value.\n  Write EXTRA_ENV=\"A=1 B='x y'\".")
        # A secret reaches the job through sbatch's environment, and so stays out of continue.sh.
        (os.environ if is_secret(found[1], found[2]) else env)[found[1]] = found[2]
    return site.model_copy(update={"env": site.env | env})


def _words(name: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(name, ""))
    except ValueError as error:
        raise UserError(f"{name}: {error}.\n  Quote it as you would on a command line.") from None


def _switch(name: str) -> bool:
    return os.environ.get(name, "").lower() not in ("", "0", "false", "no")


def _watch(jobs: list[Job]) -> None:
    wait_for([job.folder for job in jobs])
    failed = 0
    for job in jobs:
        verdict = SuiteVerdict.read(Path(job.env["EXP_DIR"]))
        failure = verdict.failure if verdict else f"It never started, or was killed. Its logs are in {job.folder}."
        print(f"FAIL {job.name}: {failure}" if failure else f"PASS {job.name}")
        failed += bool(failure)
    if failed:
        raise RunError(f"{failed} of {len(jobs)} scripts failed.")


if __name__ == "__main__":
    run(launch)
