"""Submitting a job to Kubernetes, and following it there."""

import base64
import json
import os
import re
import secrets
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import yaml

from nemo_rl.config.problems import refuse
from nemo_rl.errors import RunError, UserError
from nemo_rl.files import write_whole
from nemo_rl.launch.job import Job
from nemo_rl.launch.job_paths import JobPath, snapshot_path
from nemo_rl.launch.kubernetes.files import input_keys, inputs_to_send, require_on_volumes, snapshot_parts
from nemo_rl.launch.kubernetes.kubectl import Kubectl, pinned
from nemo_rl.launch.kubernetes.manifests import LOG_DIR, OURS, TOKEN, JobObjects, KubernetesObject, PodJob, object_name
from nemo_rl.launch.kubernetes.pod import REPORT
from nemo_rl.launch.kubernetes.states import container_state, is_active, pods_of, rank_of, state_of
from nemo_rl.launch.launcher import JobState, Launcher, record_job
from nemo_rl.launch.site import Site
from nemo_rl.tracking.status import read_state

_RECORD, _FORMAT_VERSION = "kubernetes.json", 1
_FOLLOW_SECONDS = 3
_REPORT_LINES = 5000  # of a log's end, in which the latest report is looked for
_PREFACE = """\
# Submitting adds three things: the Job's id, as the owner of the other objects; a new random token, in the Secret;
# and the files, in any ConfigMap.
"""


@dataclass(frozen=True)
class SentJob:
    """The stored format of kubernetes.json."""

    context: str
    namespace: str
    name: str
    uid: str
    logs: str
    cancelled: bool = False
    format_version: int = _FORMAT_VERSION

    @classmethod
    def read(cls, folder: Path) -> "SentJob | None":
        return read_state(folder / _RECORD, _FORMAT_VERSION, "submission", lambda values: cls(**values))

    def write(self, folder: Path) -> None:
        write_whole(folder / _RECORD, json.dumps(asdict(self), indent=2).encode())

    @property
    def kubectl(self) -> Kubectl:
        return Kubectl(self.context, self.namespace)

    def find(self) -> KubernetesObject | None:
        """A later submission may have taken the name."""
        jobs = self.kubectl.list_of("jobs", f"--field-selector=metadata.name={self.name}")
        return next((job for job in jobs if job["metadata"]["uid"] == self.uid), None)

    def heads(self) -> list[str]:
        """The pods of rank 0 that have a log, oldest first."""
        pods = (pod for pod in pods_of(self.kubectl, self.uid) if not rank_of(pod))
        started = (pod for pod in pods if container_state(pod, "running") or container_state(pod, "terminated"))
        return [pod["metadata"]["name"] for pod in started]


class _ManifestDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Kubernetes would read y as true, and 1e3 as a number."""
        style = "|" if "\n" in data else '"' if re.fullmatch(r"[yYnN]|[-+.]?\d.*", data) else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_ManifestDumper.add_representer(str, _ManifestDumper.represent_str)


class KubernetesLauncher(Launcher):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        assert site.kubernetes
        self._settings = site.kubernetes
        self.shares_files = self.prepares_here = site.kubernetes.shared

    def require(self) -> None:
        pinned(self._settings.context, self._settings.namespace)

    def fitted(self, job: Job, paths: Sequence[JobPath]) -> Job:
        settings, here = self._settings, job.workdir
        if job.segment_size:
            remedy = "Remove it, and place the pods with node_selector or your queue's annotations."
            raise refuse("cluster.segment_size", "Only Slurm can place a job in segments.", remedy)
        env = {"HF_HOME": str(settings.default_workdir / "huggingface")} | self.site.env | dict(job.env)
        paths = [path for path in paths if not path.key.startswith("HF_") or path.key in self.site.env]
        if settings.shared:
            require_on_volumes([JobPath("the working folder", str(here)), *paths], settings, here)
            env |= {"HOME": str(Path.home())} if any(path.name.startswith("~") for path in paths) else {}
            workdir, logs, inputs = here, job.folder, {}
        else:
            inputs = inputs_to_send([path for path in paths if path != snapshot_path(job.folder)], settings, here)
            workdir, logs = settings.default_workdir, settings.default_workdir / "job_logs" / job.folder.name
        names = (workdir / Path(path.name).expanduser() for path in paths if path.key == "logger.log_dir")
        log_dir = next((Path(os.path.normpath(name)) for name in names), None)
        changes = {"name": object_name(job.name), "workdir": workdir, "env": env}
        return PodJob(**vars(job) | changes | {"logs": logs, "log_dir": log_dir, "inputs": inputs})

    def sees(self, job: Job, folder: Path) -> bool:
        return self._settings.shared and bool(self._settings.volume_of(folder))

    def log_dir_here(self, job: Job, name: str) -> Path:
        if self._settings.shared:
            return super().log_dir_here(job, name)
        inside = Path(os.path.normpath(job.workdir / name))
        if inside.is_relative_to(job.workdir):
            return Path.cwd() / inside.relative_to(job.workdir)
        return job.folder.parent / "runs" / inside.relative_to("/")

    def _objects(self, job: Job) -> list[KubernetesObject]:
        assert isinstance(job, PodJob), "it comes from `fitted`"
        made = JobObjects(job, self.site, self._settings)
        objects = [made.indexed_job(), *made.owned()]
        if re.search("[\ud800-\udfff]", json.dumps(objects, ensure_ascii=False)):
            raise UserError(
                "An override or a path is not UTF-8, which Kubernetes cannot carry.\n  Retype or rename it."
            )
        return objects

    def describe(self, job: Job) -> str:
        texts = yaml.dump_all(self._objects(job), Dumper=_ManifestDumper, sort_keys=False, width=1 << 20)
        return _PREFACE + texts

    def submit(self, job: Job) -> list[str]:
        assert isinstance(job, PodJob)
        kubectl, (indexed, *owned) = pinned(self._settings.context, self._settings.namespace), self._objects(job)
        self._fill(job, owned)
        _make_way(kubectl, job)
        (job.folder / "manifests.yaml").write_text(self.describe(job))
        try:
            namespace, uid = kubectl.create(indexed).split()
        except RunError as error:
            raise UserError(f"{error}\n  Kubernetes refused the Job in {job.folder / 'manifests.yaml'}.") from None
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job.name, "uid": uid, "blockOwnerDeletion": True}
        for item in owned:
            item["metadata"]["ownerReferences"] = [owner]
        try:
            kubectl.create(*owned[:-1])
            kubectl.create(owned[-1])  # the Secret, for which the pods wait
        except BaseException:
            kubectl.run("delete", "job", job.name, "--cascade=foreground")
            raise
        SentJob(kubectl.context, namespace, job.name, uid, str(job.logs)).write(job.folder)
        record_job(job.folder, job.name)
        return [job.name]

    def _fill(self, job: PodJob, owned: list[KubernetesObject]) -> None:
        parts = [] if self._settings.shared else snapshot_parts(job.folder)
        contents = [{f"part-{number}": part} for number, part in enumerate(parts)]
        inputs = {key: job.inputs[inside].read_bytes() for key, inside in input_keys(job.inputs).items()}
        config_maps = [item for item in owned if item["kind"] == "ConfigMap"]
        for item, files in zip(config_maps, contents + [inputs] * bool(inputs), strict=True):
            item["binaryData"] = {key: base64.b64encode(data).decode() for key, data in files.items()}
        owned[-1]["stringData"] = {TOKEN: secrets.token_hex(32)}

    def states(self, folder: Path) -> dict[str, JobState]:
        if not (sent := SentJob.read(folder)):
            return {}
        if job := sent.find():
            return {sent.name: state_of(sent.kubectl, job)}
        return {sent.name: JobState("failed", "CANCELLED")} if sent.cancelled else {}

    def cancel(self, folder: Path) -> None:
        if (sent := SentJob.read(folder)) and (job := sent.find()) and is_active(job):
            # In the foreground, the Job lasts until its pods have saved, and so keeps another from starting.
            sent.kubectl.run("delete", "job", sent.name, "--cascade=foreground", "--wait=false")
            replace(sent, cancelled=True).write(folder)

    def fetch(self, folder: Path, log_dir: Path) -> None:
        sent = None if self._settings.shared else SentJob.read(folder)
        for pod in sent.heads()[-1:] if sent else ():
            assert sent
            for report in REPORT.findall(sent.kubectl.run("logs", pod, "-c", "node", f"--tail={_REPORT_LINES}"))[-1:]:
                for name, text in json.loads(report).items():
                    file = log_dir / "status.json" if name == "status" else folder / Path(name).name / "error"
                    file.parent.mkdir(exist_ok=True)
                    write_whole(file, text.encode(), durable=False)

    def logs(self, folder: Path, follow: bool) -> None:
        if self._settings.shared:
            return super().logs(folder, follow)
        sent, shown = SentJob.read(folder), set[str]()
        while sent:
            goes_on = follow and (job := sent.find()) and is_active(job)
            for pod in sent.heads():
                if pod not in shown:
                    shown.add(pod)
                    _print_log(sent.kubectl, pod, follow)
            if not goes_on:
                break
            time.sleep(_FOLLOW_SECONDS)
        if not shown:
            earlier = f" The output of earlier pods is on the volume, in {sent.logs}." if sent else ""
            raise UserError(f"Rank 0 has no pod with a log.\n  `nemo-rl status` shows the job.{earlier}")


def _make_way(kubectl: Kubectl, job: PodJob) -> None:
    """Refuses a run that is under way, and removes the Job that it had before."""
    for other in kubectl.list_of("jobs"):
        metadata = other["metadata"]
        name, is_ours = metadata["name"], OURS.items() <= metadata.get("labels", {}).items()
        same_logs = is_ours and job.log_dir and metadata.get("annotations", {}).get(LOG_DIR) == str(job.log_dir)
        if name == job.name and not is_ours:
            raise UserError(f"The namespace has a Job {name} that nemo-rl did not make.\n  Give another --name.")
        if (name == job.name or same_logs) and is_active(other):
            shared = f"writes to {job.log_dir}" if same_logs else "has this name"
            remedy = "Wait for it to end, stop it with `nemo-rl cancel`, or give another logger.log_dir and name."
            raise UserError(f"The Job {name} {shared}, and is {state_of(kubectl, other).text}.\n  {remedy}")
    kubectl.run("delete", "job", job.name, "--cascade=foreground", "--ignore-not-found")


def _print_log(kubectl: Kubectl, pod: str, follow: bool) -> None:
    print(f"==> {pod}", file=sys.stderr)
    command = kubectl.command("logs", pod, "-c", "node", *["--follow"] * follow)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, errors="replace") as process:
        for line in process.stdout or ():
            print(REPORT.sub("", line), end="", flush=True)
    if process.returncode:
        raise RunError(f"The log of {pod} cannot be read.")
