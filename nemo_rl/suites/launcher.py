"""`tools/launch SCRIPT...`, which takes its options from the environment as NeMo-RL's does."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from nemo_rl.config.secrets import is_secret
from nemo_rl.errors import RunError, UserError
from nemo_rl.launch.job import require_slurm, submit
from nemo_rl.launch.job import script as submitting_script
from nemo_rl.launch.site import Site, load_site
from nemo_rl.launch.snapshot import next_folder, snapshot_checkout
from nemo_rl.suites.lists import find_checkout
from nemo_rl.suites.mounts import checked_site
from nemo_rl.suites.scripts import Script, read_script
from nemo_rl.suites.slurm import inside, job_of, site_of, wait_for
from nemo_rl.suites.steps import run
from nemo_rl.suites.verdict import SuiteVerdict


def launch() -> None:
    paths, dry_run = sys.argv[1:], os.environ.get("DRYRUN") or "0"
    if not paths or paths[0].startswith("-"):
        raise UserError("Usage: tools/launch SCRIPT...\n  docs/suites.md lists the variables that it reads.")
    if dry_run not in ("0", "1", "2"):
        raise UserError(f"DRYRUN={dry_run}\n  Use 1 to print the cost, or 2 to make the snapshots too.")
    scripts, watches = [read_script(Path(path)) for path in paths], _switch("WATCH")
    for script in scripts:
        print(f"[INFO]: {int(script.gpu_hours)} GPU hours to run {script.path}")
    if dry_run != "1":
        site, arguments = _site(), _words("EXTRA_SCRIPT_ARGS")
        for script in scripts:
            script.require_runnable()
        sites = {
            own: checked_site(
                find_checkout(own.path.parent), own, _snapshot_of(own, site), arguments, site, "{} to MOUNTS"
            )
            for own in scripts
        }
        if dry_run == "0":
            require_slurm()
        places = [_start(script, sites[script], arguments, submits=dry_run == "0") for script in scripts]
    print(f"[INFO]: Total GPU hours: {sum(int(script.gpu_hours) for script in scripts)}")
    if watches and dry_run == "0":
        _watch(places)


def _snapshot_of(script: Script, site: Site) -> Path:
    code = Path(site.snapshots).expanduser().resolve() / script.name
    return next_folder(site, script.name) if code.exists() else code  # it holds older code, and perhaps a run


def _start(script: Script, site: Site, arguments: list[str], submits: bool) -> tuple[Path, Path]:
    """The snapshot, and the run's folder in it."""
    root = find_checkout(script.path.parent)
    relative, code = inside(root, script), _snapshot_of(script, site)
    snapshot_checkout(root, code)
    if _switch("IS_RELEASE"):
        commit = subprocess.run(["git", "-C", root, "rev-parse", "--short", "HEAD"], capture_output=True, text=True)
        name = f"logger.wandb.name={script.name}-{commit.stdout.strip()}"
        arguments = ["logger.wandb.project=nemo-rl-release", name, *arguments]
    folder = code / relative.with_suffix("")
    site = site_of(script, site).model_copy(update={"env": site.env | {"EXP_DIR": str(folder)}})
    job = job_of(script, code / relative, code, code, arguments, site)
    if submits:
        print(f"[INFO]: Submitted {script.name} as job {', '.join(submit(job, site))}, from {code}")
    else:
        (code / "continue.sh").write_text(submitting_script(job, site))
        (code / "continue.sh").chmod(0o755)
        print(f"[INFO]: Submit {script.name} with {code / 'continue.sh'}")
    return code, folder


def _site() -> Site:
    given = {name.lower(): os.environ.get(name) or None for name in ("CONTAINER", "ACCOUNT", "PARTITION", "MOUNTS")}
    site = load_site(None, **given, gres=False if _switch("EXCLUDE_GRES") else None)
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


def _watch(places: list[tuple[Path, Path]]) -> None:
    wait_for([code for code, _ in places])
    failed = 0
    for code, folder in places:
        verdict = SuiteVerdict.read(folder)
        failure = verdict.failure if verdict else f"It never started, or was killed. Its logs are in {code}."
        print(f"FAIL {folder.name}: {failure}" if failure else f"PASS {folder.name}")
        failed += bool(failure)
    if failed:
        raise RunError(f"{failed} of {len(places)} scripts failed.")


if __name__ == "__main__":
    run(launch)
