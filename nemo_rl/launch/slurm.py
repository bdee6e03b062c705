"""A job under ray.sub, as a chain of Slurm jobs. The script that submits it stays behind, to be run again."""

import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nemo_rl.errors import RunError, UserError
from nemo_rl.launch.container import Container, Mount, read_mounts
from nemo_rl.launch.job import Job, check_job, refuse_folder
from nemo_rl.launch.job_paths import JobPath, home_for, require_mounted
from nemo_rl.launch.launcher import JobState, Launcher, submitted_jobs
from nemo_rl.launch.site import Site

_ANSWER_SECONDS = 60
_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD")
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


class SlurmLauncher(Launcher):
    def require(self) -> None:
        if not shutil.which("sbatch"):
            remedy = "Submit from a login node of the cluster, or give the site profile another launcher's section."
            raise UserError(f"There is no sbatch on this machine.\n  {remedy}")

    def fitted(self, job: Job, paths: Sequence[JobPath]) -> Job:
        if not self.site.container:
            return job
        require_mounted(paths, self._container(job), job.workdir, job.workdir, "--mounts {}")
        return replace(job, env={**job.env, **home_for(paths)})

    def log_dir_here(self, job: Job, name: str) -> Path:
        found = self._on_host(job, job.workdir / Path(name).expanduser())
        assert found
        return found

    def sees(self, job: Job, folder: Path) -> bool:
        return self._on_host(job, folder) == folder.resolve()

    def _on_host(self, job: Job, path: Path) -> Path | None:
        container = self._container(job)
        return container.on_host(container.resolve(path)) if self.site.container else path.resolve()

    def _container(self, job: Job) -> Container:
        here = job.workdir
        snapshot = [] if job.folder.is_relative_to(here) else [Mount(job.folder, job.folder)]
        return Container((Mount(here, here), *read_mounts(self.site.mounts, here), *snapshot))  # in ray.sub's order

    def describe(self, job: Job) -> str:
        return f"{job.folder / 'continue.sh'} would hold:\n{_script(job, self.site)}"

    def write_script(self, job: Job) -> Path:
        check_job(job, self.site)
        text = _script(job, self.site)
        job.folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(RAY_SUB, job.folder / "ray.sub")
        file = job.folder / "continue.sh"
        file.write_bytes(text.encode(errors="surrogateescape"))
        file.chmod(0o755)
        return file

    def submit(self, job: Job) -> list[str]:
        file = self.write_script(job)
        result = subprocess.run(["bash", file], capture_output=True, text=True, errors="replace")
        ids = result.stdout.split()
        if result.returncode and ids:
            raise RunError(f"Slurm took only {', '.join(ids)} of {job.runs} jobs:\n{result.stderr.rstrip()}")
        if result.returncode:
            remedy = "Correct the site profile or the options. A dry run shows what is sent."
            raise UserError(f"{result.stderr.rstrip()}\n  Slurm refused the job. {remedy}")
        sys.stderr.write(result.stderr)
        return ids

    def states(self, folder: Path) -> dict[str, JobState]:
        """Slurm forgets a job some minutes after its end."""
        return job_states(submitted_jobs(folder))

    def cancel(self, folder: Path) -> None:
        # The last goes first, or it would start when the one before it ends.
        if active := [job for job, state in self.states(folder).items() if state.active]:
            _ask("scancel", *sorted(active, key=int, reverse=True))


def job_states(ids: Sequence[str]) -> dict[str, JobState]:
    if not ids:
        return {}
    jobs = ",".join([*ids, ids[0]])  # given just one id, squeue fails if that is forgotten
    lines = _ask("squeue", "--noheader", "--states=all", f"--jobs={jobs}", "--format=%i %T %L %R").splitlines()
    return {row[0]: _state(*row[1:]) for row in (line.split(maxsplit=3) for line in lines)}


def _state(state: str, time_left: str, where: str = "") -> JobState:
    """`where` is the job's nodes, or why it waits."""
    if state == "RUNNING":
        return JobState("running", f"RUNNING on {where}, {time_left} left")
    if state in (*_WAITING, "COMPLETING", "SUSPENDED", "RESIZING"):
        return JobState("pending" if state in _WAITING else "running", f"{state} {where}")
    return JobState("done" if state == "COMPLETED" else "failed", state)


def _ask(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"Slurm cannot be asked: {error}") from None
    if result.returncode:
        raise RunError(f"Slurm cannot be asked: {result.stderr.strip()}")
    return result.stdout


def _script(job: Job, site: Site) -> str:
    refuse_folder(job.folder, "\\")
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
