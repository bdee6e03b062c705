"""A command on a gang of nodes, which any launcher can run."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from nemo_rl.config.override_parser import parse_override
from nemo_rl.config.tree import walk
from nemo_rl.errors import UserError
from nemo_rl.launch.launcher import launcher_for, record_site
from nemo_rl.launch.site import Site, refuse_secret


@dataclass(frozen=True)
class Job:
    name: str  # jobs of one name run one at a time
    command: str  # from shlex.join
    nodes: int
    gpus_per_node: int
    minutes: int  # of each job
    folder: Path  # absolute; it gets what was sent, and the jobs' logs
    workdir: Path
    snapshots: tuple[Path, ...]  # they go first on PYTHONPATH
    runs: int = 1
    requeues: int = 2
    segment_size: int | None = None
    comment: str = ""
    env: Mapping[str, str] = field(default_factory=dict)  # written to the job's folder, so never a secret

    @property
    def gpu_hours(self) -> float:
        return self.runs * self.nodes * self.gpus_per_node * self.minutes / 60


def describe(job: Job, site: Site) -> str:
    """Exactly what `submit` would send."""
    check_job(job, site)
    return launcher_for(site).describe(job)


def submit(job: Job, site: Site) -> list[str]:
    """Returns the ids of the launcher's jobs, in order."""
    launcher = launcher_for(site)
    launcher.require()
    check_job(job, site)
    record_site(job.folder, site)
    return launcher.submit(job)


def check_job(job: Job, site: Site) -> None:
    """Refuses secrets, since a launcher writes all of this down, and folders that PYTHONPATH cannot name."""
    for folder in job.snapshots:
        refuse_folder(folder, ":")
    for key, value in walk(site.model_dump(mode="json")):
        refuse_secret(f"site profile: {key}", value)
    for word in shlex.split(job.command):
        if override := parse_override(word):
            key, value = override.key_or_group, override.value()
            for inner_key, inner_value in [(key, value), *walk(value, key)]:
                refuse_secret(f"command line: {inner_key}", inner_value, inner_key)
    for place, text in {"the job's command": job.command, **job.env}.items():
        refuse_secret(place, text)


def refuse_folder(folder: Path, forbidden: str) -> None:
    if forbidden in str(folder):
        cause = f"{folder}: a job's code and logs cannot be under a name that holds `{forbidden}`."
        raise UserError(f"{cause}\n  Set `snapshots` in the site profile to another folder.")
