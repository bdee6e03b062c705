"""The command of a container that runs `nemo-rl node`. Its launcher adds the rank, the head's address and the token."""

import shlex
from pathlib import PurePath

from nemo_rl.launch.job import Job
from nemo_rl.launch.site import Site


def node_command(job: Job, site: Site, job_id: str | None, logs: PurePath | None = None) -> list[str]:
    """The attempts' folders are made in `logs`, which is the job's folder by default.

    Without a `job_id`, the launcher sets NEMO_RL_JOB.
    """
    options = {"nodes": job.nodes, "gpus": job.gpus_per_node, "time": job.minutes, "runs": job.runs}
    words = [f"--{name}={value}" for name, value in {**options, "folder": logs or job.folder}.items()]
    words += [f"--job={job_id}"] * bool(job_id)
    lines = [
        "set -e",
        *(f"export {name}={shlex.quote(value)}" for name, value in {**site.env, **job.env}.items()),
        f"export PYTHONPATH={shlex.quote(':'.join(map(str, job.snapshots)))}${{PYTHONPATH:+:$PYTHONPATH}}",
        f"cd {shlex.quote(str(job.workdir))}",
        "ulimit -Sn hard",
        "ulimit -Sl hard",
        *[f"eval {shlex.quote(site.setup_command)}"] * bool(site.setup_command),
        shlex.join(["exec", site.python or "python3", "-P", "-m", "nemo_rl.cli", "node", *words, "--"])
        + f" {shlex.join(shlex.split(job.command))}",
    ]
    return ["bash", "-c", "\n".join(lines)]
