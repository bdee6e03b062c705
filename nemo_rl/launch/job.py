"""A command under ray.sub, as a chain of Slurm jobs. The script that submits it stays behind, to be run again."""

import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from nemo_rl.config.override_parser import parse_override
from nemo_rl.config.tree import walk
from nemo_rl.errors import RunError, UserError
from nemo_rl.launch.site import Site, refuse_secret

_PACKAGE = Path(__file__).parents[1]
# A wheel holds it inside the package, a checkout beside it.
RAY_SUB = _PACKAGE / "ray.sub" if (_PACKAGE / "ray.sub").exists() else _PACKAGE.parent / "ray.sub"

_SCRIPT = """\
#!/usr/bin/env bash
# Submits this run, or continues it. Secrets are not here: sbatch passes on those of the shell that runs this.
set -euo pipefail
for name in "${{!SLURM_@}}"; do [[ $name == SLURM_CONF* || $name == SLURM_JWT ]] || unset "$name"; done # an outer job's
{exports}
# All of each node's memory. Unlike --mem=0, this yields to --mem-per-cpu and --mem-per-gpu.
[[ ${{SBATCH_MEM_PER_NODE:-}}${{SBATCH_MEM_PER_CPU:-}}${{SBATCH_MEM_PER_GPU:-}} ]] || export SBATCH_MEM_PER_NODE=0
export PYTHONPATH={code}${{PYTHONPATH:+:$PYTHONPATH}} PREVIOUS_JOB=
for _ in $(seq {runs}); do
    job=$({sbatch})
    job=${{job%;*}}
    [[ -z $PREVIOUS_JOB ]] || echo "$job" >"$BASE_LOG_DIR/$PREVIOUS_JOB.next"
    echo "$job" | tee -a "$BASE_LOG_DIR/jobs"
    PREVIOUS_JOB=$job
done
"""


@dataclass(frozen=True)
class Job:
    name: str  # jobs of one name run one at a time
    command: str  # for bash; see shlex.join
    nodes: int
    gpus_per_node: int
    minutes: int  # of each job
    folder: Path  # absolute; it gets continue.sh, ray.sub and the jobs' logs
    workdir: Path
    snapshots: tuple[Path, ...]  # they go first on PYTHONPATH
    runs: int = 1
    requeues: int = 2
    segment_size: int | None = None
    comment: str = ""
    env: Mapping[str, str] = field(default_factory=dict)  # written to continue.sh, so never a secret

    @property
    def gpu_hours(self) -> float:
        return self.runs * self.nodes * self.gpus_per_node * self.minutes / 60


def script(job: Job, site: Site) -> str:
    """The text of continue.sh, which `submit` runs and a dry run prints."""
    for path, forbidden in [(job.folder, "\\"), *((folder, ":") for folder in job.snapshots)]:
        if forbidden in str(path):
            cause = f"{path}: a job's code and logs cannot be under a name that holds `{forbidden}`."
            raise UserError(f"{cause}\n  Set `snapshots` in the site profile to another folder.")
    for word in shlex.split(job.command):
        if override := parse_override(word):
            key, value = override.key_or_group, override.value()
            for inner_key, inner_value in [(key, value), *walk(value, key)]:
                refuse_secret(f"command line: {inner_key}", inner_value, inner_key)
    for place, text in {"the job's command": job.command, **job.env}.items():
        refuse_secret(place, text)
    options = {
        "job-name": job.name,
        "nodes": job.nodes,
        "time": job.minutes,
        "account": site.account,
        "partition": site.partition,
        "gres": job.gpus_per_node and site.gres and f"gpu:{job.gpus_per_node}",
        "segment": job.segment_size,
        "dependency": "singleton",
        "export": "ALL",
        "chdir": job.workdir,
        "output": f"{str(job.folder).replace('%', '%%')}/slurm-%j.out",
    }
    sbatch = ["sbatch", "--parsable", *(f"--{name}={value}" for name, value in options.items() if value)]
    sbatch += ["--no-requeue"] * (not job.requeues) + [*site.sbatch]
    sbatch += [f"--comment={job.comment}"] * bool(job.comment) + [str(job.folder / "ray.sub")]
    variables = {**site.env, **job.env} | {
        "COMMAND": job.command,
        "CONTAINER": site.container,
        "MOUNTS": ",".join(site.mounts),
        "SETUP_COMMAND": site.setup_command,
        "NEMO_RL_PYTHON": site.python or ("" if site.container else sys.executable),
        "GPUS_PER_NODE": str(job.gpus_per_node),
        "MAX_REQUEUES": str(job.requeues),
        "BASE_LOG_DIR": str(job.folder),
    }
    return _SCRIPT.format(
        exports="\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
        code=shlex.quote(":".join(map(str, job.snapshots))),
        runs=job.runs,
        sbatch=" \\\n        ".join(map(shlex.quote, sbatch)),
    )


def require_slurm() -> None:
    if not shutil.which("sbatch"):
        raise UserError("There is no sbatch on this machine.\n  Submit from a login node of the cluster.")


def write_script(job: Job, site: Site) -> Path:
    text = script(job, site)
    job.folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(RAY_SUB, job.folder / "ray.sub")
    file = job.folder / "continue.sh"
    file.write_bytes(text.encode(errors="surrogateescape"))
    file.chmod(0o755)
    return file


def submit(job: Job, site: Site) -> list[str]:
    """Returns the ids of the chain's jobs, in order."""
    require_slurm()
    file = write_script(job, site)
    result = subprocess.run(["bash", file], capture_output=True, text=True, errors="replace")
    ids = result.stdout.split()
    if result.returncode and ids:
        raise RunError(f"Slurm took only {', '.join(ids)} of {job.runs} jobs:\n{result.stderr.rstrip()}")
    if result.returncode:
        raise UserError(f"{result.stderr.rstrip()}\n  Slurm refused the job. Its options are in {file}.")
    sys.stderr.write(result.stderr)
    return ids
