"""A job as one call of a Modal function. This machine sees the nodes' files only through Modal's client."""

import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePosixPath

from nemo_rl.config import Config
from nemo_rl.config.paths import is_shipped
from nemo_rl.config.problems import Problem, RecipeError, refuse
from nemo_rl.distributed.network import STAGING
from nemo_rl.errors import RunError, UserError
from nemo_rl.files import write_whole
from nemo_rl.launch.attempts import attempts_of, status_of
from nemo_rl.launch.job import Job
from nemo_rl.launch.job_paths import HUB_CACHES, JobPath, snapshot_path
from nemo_rl.launch.launcher import JobState, Launcher, submitted_jobs
from nemo_rl.launch.modal import client
from nemo_rl.launch.modal.request import JOBS, MAX_MINUTES, ModalRequest, request_for
from nemo_rl.launch.modal.settings import MODAL_GPUS
from nemo_rl.launch.site import Site
from nemo_rl.launch.variables import require_variables
from nemo_rl.tracking.status import read_state

_RECORD = "modal.json"


@dataclass(frozen=True)
class ModalJob(Job):
    log_dir: str = ""  # in the container
    inputs: tuple[JobPath, ...] = ()  # this machine has them, and a volume must too


class ModalLauncher(Launcher):
    shares_files = prepares_here = False

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        assert site.modal
        self._settings = site.modal
        self.gpu = MODAL_GPUS.get((site.modal.gpu or "").upper())

    def require(self) -> None:
        """Modal's client says by itself if it has no token."""

    def check(self, config: Config) -> None:
        cluster, unseen = config.cluster, "On Modal, a node sees what another writes only in the next attempt."
        require_variables(config, self.site, bool(self._settings.secrets))
        if cluster.segment_size:
            raise refuse("cluster.segment_size", "Modal places the nodes itself.", "Set it to null.")
        if cluster.gpus_per_node and not self._settings.gpu:
            raise UserError("The site profile names no GPU.\n  Add one to its `modal` section, as in `gpu: H200`.")
        if cluster.num_nodes == 1:
            return
        if not cluster.gpus_per_node:
            raise refuse("cluster.num_nodes", "Modal has no clusters without GPUs.", "Use one node.")
        if config.policy.generation.delta_refit.folder:
            raise refuse("policy.generation.delta_refit.shared_dir", unseen, "Refit over the network.")

    def fitted(self, job: Job, paths: Sequence[JobPath]) -> Job:
        if job.minutes > MAX_MINUTES:
            raise UserError("Modal ends a function after a day.\n  Give a --time of 23:30:00 at most, and --runs.")
        if (file := self._settings.dockerfile) and not Path(file).expanduser().is_file():
            raise UserError(f"site profile: modal.dockerfile\n  There is no {file}. Submit from the build's folder.")
        env = {"HF_HOME": self.site.env.get("HF_HOME", str(self._settings.workdir / "huggingface"))}
        caches = [JobPath(f"site profile: env.{key}", name) for key, name in self.site.env.items() if key in HUB_CACHES]
        own = [path for path in paths if path != snapshot_path(job.folder) and path.key not in HUB_CACHES]
        own = [path for path in own if path.is_written or not is_shipped(path.name)]
        if outside := [path for path in own + caches if not self._settings.on_volume(self._inside(path.name))]:
            remedy = f"Use a relative path, or one under {' or '.join(self._settings.volumes)}."
            raise RecipeError([Problem(path.key, f"{path.name} is on no volume in Modal.", remedy) for path in outside])
        env |= {STAGING: self.site.env.get(STAGING, "/tmp/nemo-rl-staging")} if job.nodes > 1 else {}
        log_dir = next(self._inside(path.name) for path in own if path.key == "logger.log_dir")
        placed = replace(job, workdir=Path(self._settings.workdir), env={**job.env, **env})
        return ModalJob(**vars(placed), log_dir=str(log_dir), inputs=tuple(path for path in own if not path.is_written))

    def _inside(self, name: str) -> PurePosixPath:
        return PurePosixPath(name if name.startswith("~") else os.path.normpath(self._settings.workdir / name))

    def log_dir_here(self, job: Job, name: str) -> Path:
        return job.folder if Path(name).is_absolute() else Path(name).resolve()

    def sees(self, job: Job, folder: Path) -> bool:
        return False

    def describe(self, job: Job) -> str:
        assert isinstance(job, ModalJob)
        uploads = "".join(f"{path.key}: a volume must have {path.name}. {self._upload(path)}\n" for path in job.inputs)
        return f"{uploads}Modal would get:\n{json.dumps(asdict(self._request(job, 'train')), indent=2)}"

    def _request(self, job: Job, function: str) -> ModalRequest:
        return request_for(job, self.site, self._settings, function)

    def submit(self, job: Job) -> list[str]:
        assert isinstance(job, ModalJob)
        self._require_inputs(job)
        self._require_no_twin(job)
        request = self._request(job, "train")
        record = {"format_version": 1, "log_dir": job.log_dir, "request": asdict(request)}
        (job.folder / _RECORD).write_text(json.dumps(record, indent=2))
        return [client.spawn(request, job.folder)]

    def prepare(self, job: Job) -> None:
        assert isinstance(job, ModalJob)
        self._require_inputs(job)
        if status := client.call(self._request(job, "prepare")):
            raise (UserError if status == 2 else RunError)("prepare failed on Modal. Its output is above.")

    def _require_inputs(self, job: ModalJob) -> None:
        files, problems = client.ModalFiles(self._settings), []
        for path in job.inputs:
            inside = self._inside(path.name)
            if str(inside) not in self._settings.volumes and inside.name not in files.names_in(inside.parent):
                problems.append(Problem(path.key, f"Only this machine has {path.name}.", self._upload(path)))
        if problems:
            raise RecipeError(problems)

    def _upload(self, path: JobPath) -> str:
        volume, within = self._settings.on_volume(self._inside(path.name)) or ("", "")
        return f"Upload it with: {shlex.join(['modal', 'volume', 'put', volume, path.name, within])}"

    def _require_no_twin(self, job: ModalJob) -> None:
        """Volumes have no locks, which would keep two runs out of one folder."""
        for folder in (record.parent for record in job.folder.parent.glob(f"*/{_RECORD}")):
            if _log_dir(folder) == job.log_dir and any(state.active for state in _outcomes(folder).values()):
                cause = f"The job in {folder} has not ended, and writes to {job.log_dir} too."
                raise refuse("logger.log_dir", cause, "Wait for it, cancel it, or give this run its own folders.")

    def states(self, folder: Path) -> dict[str, JobState]:
        """Modal does not say whether a call has started, but an attempt's folder does."""
        states, files, jobs = _outcomes(folder), client.ModalFiles(self._settings), self._settings.workdir / JOBS
        for job in submitted_jobs(folder):
            for name in (name for name in files.names_in(jobs) if name.startswith(f"{job}-")):
                (folder / name).mkdir(exist_ok=True)
                for file in {"status", "error"}.intersection(files.names_in(jobs / name)):
                    write_whole(folder / name / file, files.read(jobs / name / file) or b"", durable=False)
            attempts = attempts_of(folder, job)
            if job in states and states[job].active and attempts and status_of(attempts[-1]) is None:
                states[job] = JobState("running", f"RUNNING, attempt {len(attempts)}")
        return states

    def job_logs(self, folder: Path) -> str:
        return str(self._settings.workdir / JOBS)

    def fetch(self, folder: Path, log_dir: Path) -> None:
        if status := client.ModalFiles(self._settings).read(PurePosixPath(_log_dir(folder), "status.json")):
            write_whole(log_dir / "status.json", status, durable=False)
        else:  # it would be that of a run on this machine
            (log_dir / "status.json").unlink(missing_ok=True)

    def cancel(self, folder: Path) -> None:
        for job, state in _outcomes(folder).items():
            if state.active:
                client.cancel(job)

    def logs(self, folder: Path, follow: bool) -> None:
        for job in submitted_jobs(folder):
            client.print_logs(job, follow)


def _log_dir(folder: Path) -> str:
    return read_state(folder / _RECORD, 1, "submission", lambda record: str(record["log_dir"])) or ""


def _outcomes(folder: Path) -> dict[str, JobState]:
    return {job: state for job in submitted_jobs(folder) if (state := client.outcome(job))}
