"""Submitting a job to Kubernetes, and following it there."""

import base64
import json
import os
import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.errors import RunError, UserError
from nemo_rl.files import write_whole
from nemo_rl.launch.job import Job
from nemo_rl.launch.job_paths import JobPath, snapshot_path
from nemo_rl.launch.kubernetes.files import input_keys, inputs_to_send, require_on_volumes, snapshot_parts
from nemo_rl.launch.kubernetes.kubectl import Kubectl, pinned
from nemo_rl.launch.kubernetes.manifests import LOG_DIR, OURS, TOKEN, JobObjects, KubernetesObject, PodJob, object_name
from nemo_rl.launch.kubernetes.printing import as_yaml
from nemo_rl.launch.kubernetes.sent import SentJob
from nemo_rl.launch.kubernetes.states import is_active, state_of
from nemo_rl.launch.launcher import JobState, Launcher, record_job
from nemo_rl.launch.site import Site
from nemo_rl.launch.variables import require_variables
from nemo_rl.planning.hardware import GPUS


class KubernetesLauncher(Launcher):
    prepares_here = False  # so the image is checked too

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        assert site.kubernetes
        self._settings = site.kubernetes
        self.shares_files = site.kubernetes.shared
        product = site.kubernetes.node_selector.get("nvidia.com/gpu.product", "")
        if found := re.fullmatch(r"NVIDIA-(H100|H200|B200|GB200)(-80GB-HBM3)?", product):
            self.gpu = GPUS[found[1]]

    def require(self) -> None:
        pinned(self._settings.context, self._settings.namespace)

    def check(self, config: Config) -> None:
        require_variables(config, self.site, bool(self._settings.secrets))

    def fitted(self, job: Job, paths: Sequence[JobPath]) -> Job:
        settings, here = self._settings, job.workdir
        if job.segment_size:
            remedy = "Set it to null, and place the pods with node_selector or your queue's annotations."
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
        job = replace(job, name=object_name(job.name), workdir=workdir, env=env)
        return PodJob(**vars(job), logs=logs, log_dir=log_dir, inputs=inputs)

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
        return as_yaml(self._objects(job))

    def submit(self, job: Job) -> list[str]:
        assert isinstance(job, PodJob)
        kubectl, (indexed, *owned) = pinned(self._settings.context, self._settings.namespace), self._objects(job)
        self._fill(job, owned)
        _make_way(kubectl, job)
        (job.folder / "manifests.yaml").write_text(self.describe(job))
        try:
            namespace, uid = kubectl.create(indexed).split()
        except RunError as error:
            raise UserError(f"{error}\n  Kubernetes refused the Job. `submit --dry-run` prints it.") from None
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
        if (sent := SentJob.read(folder)) and (job := sent.find()) and is_active(job) and not sent.cancelled:
            if not self._settings.shared:
                sent.keep_last_log(folder)
            # In the foreground, the Job lasts until its pods have saved, and so keeps another from starting.
            sent.kubectl.run("delete", "job", sent.name, "--cascade=foreground", "--wait=false")
            replace(sent, cancelled=True).write(folder)

    def job_logs(self, folder: Path) -> str:
        return sent.logs if (sent := SentJob.read(folder)) else str(folder)

    def fetch(self, folder: Path, log_dir: Path) -> None:
        if not self._settings.shared and (sent := SentJob.read(folder)):
            for name, text in sent.latest_report(folder).items():
                file = log_dir / "status.json" if name == "status" else folder / Path(name).name / "error"
                file.parent.mkdir(exist_ok=True)
                write_whole(file, text.encode(), durable=False)

    def logs(self, folder: Path, follow: bool) -> None:
        if not self._settings.shared and (sent := SentJob.read(folder)):
            sent.print_logs(folder, follow)
        else:
            super().logs(folder, follow)

    def prepare(self, job: Job) -> None:
        assert isinstance(job, PodJob)
        self.submit(replace(job, log_dir=None))
        sent = SentJob.read(job.folder)
        assert sent
        try:
            sent.print_logs(job.folder, follow=True)
        finally:
            self.cancel(job.folder)  # after Ctrl-C
        if (state := self.states(job.folder).get(job.name, JobState("failed", "deleted"))).stage != "done":
            raise RunError(f"The Job {job.name}: {state.text}")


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
