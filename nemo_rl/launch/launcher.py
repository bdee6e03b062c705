"""What `submit`, `status`, `logs`, `cancel` and the suites need from Slurm, Kubernetes or Modal."""

import importlib
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from nemo_rl.config import Config
from nemo_rl.errors import UserError
from nemo_rl.launch.attempts import DRIVER_LOG, LogTail, attempts_of
from nemo_rl.launch.site import LAUNCHERS, Site
from nemo_rl.planning.hardware import Gpu
from nemo_rl.tracking.status import read_state

if TYPE_CHECKING:
    from nemo_rl.launch.job import Job
    from nemo_rl.launch.job_paths import JobPath

_SITE = "site.json"
_FOLLOW_SECONDS = 5


@dataclass(frozen=True)
class JobState:
    stage: Literal["pending", "running", "done", "failed"]
    text: str  # in the launcher's own words

    @property
    def active(self) -> bool:
        return self.stage in ("pending", "running")


class Launcher(ABC):
    """Starts `nemo-rl node` on each of a job's nodes. A `folder` is a submitted job's."""

    shares_files = True  # whether this machine sees what the nodes write
    prepares_here = True  # whether `nemo-rl prepare` can fill the nodes' caches from this machine
    gpu: Gpu | None = None  # the nodes' card, if the profile names one whose memory is known

    def __init__(self, site: Site) -> None:
        self.site = site

    @abstractmethod
    def require(self) -> None:
        """Refuses a machine that cannot submit."""

    @abstractmethod
    def fitted(self, job: "Job", paths: Sequence["JobPath"]) -> "Job":
        """The job as this launcher runs it. Paths that its nodes cannot reach are refused."""

    @abstractmethod
    def describe(self, job: "Job") -> str:
        """Exactly what `submit` would send."""

    @abstractmethod
    def submit(self, job: "Job") -> list[str]:
        """Sends the job, records the ids in its folder, and returns them."""

    @abstractmethod
    def states(self, folder: Path) -> dict[str, JobState]:
        """By job id. A job that the cluster has forgotten is left out. Raises RunError if it cannot be asked."""

    @abstractmethod
    def cancel(self, folder: Path) -> None: ...

    def check(self, config: Config) -> None:  # noqa: B027
        """Refuses a recipe that cannot run here."""

    def log_dir_here(self, job: "Job", name: str) -> Path:
        """This machine's folder for the job's logger.log_dir."""
        return (job.workdir / Path(name).expanduser()).resolve()

    def sees(self, job: "Job", folder: Path) -> bool:
        """Whether the nodes have this folder of this machine, under the same name."""
        return True

    def job_logs(self, folder: Path) -> str:
        """The folder of the attempts' logs, as the nodes name it."""
        return str(folder)

    def fetch(self, folder: Path, log_dir: Path) -> None:  # noqa: B027
        """Brings this machine the files that `status` reads, unless it shares them."""

    def prepare(self, job: "Job") -> None:
        """Runs a job of one node and no GPU to its end. It is needed unless `prepares_here`."""
        raise NotImplementedError

    def logs(self, folder: Path, follow: bool) -> None:
        """Prints the output of every attempt, oldest first."""
        tails: dict[Path, LogTail] = {}
        while True:
            goes_on = follow and any(state.active for state in self.states(folder).values())
            for attempt in (attempt for job in submitted_jobs(folder) for attempt in attempts_of(folder, job)):
                if attempt not in tails:
                    print(f"==> {attempt}", file=sys.stderr)
                tails.setdefault(attempt, LogTail(attempt / DRIVER_LOG)).show(to_the_end=not goes_on)
            if not goes_on:
                break
            time.sleep(_FOLLOW_SECONDS)
        if not tails:
            raise UserError(f"{folder}: no job has started, so there is no log.\n  `nemo-rl status` shows the jobs.")


def launcher_for(site: Site) -> Launcher:
    module, _, name = LAUNCHERS[site.launcher].partition(":")
    try:
        launcher: Launcher = vars(importlib.import_module(module))[name](site)
    except ModuleNotFoundError as error:
        remedy = f"Run `uv sync --extra {site.launcher}`, or install nemo-rl[{site.launcher}]."
        raise UserError(f"The package {error.name} is not installed.\n  {remedy}") from None
    return launcher


def launcher_of(folder: Path) -> Launcher:
    """The launcher that submitted the folder's jobs, with the profile that it had then."""
    return launcher_for(read_state(folder / _SITE, 1, "submission", lambda values: Site(**values)) or Site())


def record_site(folder: Path, site: Site) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    kept = site.model_dump_json(include={"format_version", site.launcher}, by_alias=True, indent=2)
    (folder / _SITE).write_text(kept)


def record_job(folder: Path, job: str) -> None:
    with (folder / "jobs").open("a") as file:
        print(job, file=file)


def submitted_jobs(folder: Path) -> list[str]:
    return (folder / "jobs").read_text().split() if (folder / "jobs").exists() else []
