"""The objects that make up a job: the Job itself, and those that it owns."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.launch.exits import STOPPED
from nemo_rl.launch.job import Job
from nemo_rl.launch.kubernetes.files import SNAPSHOT_PARTS, input_keys
from nemo_rl.launch.kubernetes.pod import KILLED
from nemo_rl.launch.kubernetes.settings import KubernetesSettings, PodVolume
from nemo_rl.launch.node_command import node_command
from nemo_rl.launch.site import Site
from nemo_rl.launch.sweep import digest

type KubernetesObject = dict[str, Any]

OURS = {"app.kubernetes.io/managed-by": "nemo-rl"}
LOG_DIR = "nemo-rl/log-dir"
QUEUE = "kueue.x-k8s.io/queue-name"
RANK = "batch.kubernetes.io/job-completion-index"
JOB_NAME = "batch.kubernetes.io/job-name"
TOKEN = "RAY_AUTH_TOKEN"
_PARTS = "/run/nemo-rl/snapshot"
_LONGEST_NAME = 52  # a pod's name adds its rank and five letters, and has 63 at most
_KEPT_SECONDS = 7 * 86_400


@dataclass(frozen=True, kw_only=True)
class PodJob(Job):
    """Its workdir and these paths are a pod's."""

    logs: Path  # gets the attempts' folders
    log_dir: Path | None
    inputs: Mapping[Path, Path]  # this machine's files


def object_name(name: str) -> str:
    """A name that a Job, a Service and a host can all have. Names that differ stay different."""
    if len(name) <= _LONGEST_NAME and re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name):
        return name
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    start = (plain if plain[:1].isalpha() else f"run-{plain}")[: _LONGEST_NAME - 7]
    return f"{start.rstrip('-')}-{digest(name)}"


def _set(**fields: Any) -> KubernetesObject:
    return {name: value for name, value in fields.items() if value}


def _field(path: str) -> KubernetesObject:
    return {"valueFrom": {"fieldRef": {"fieldPath": path}}}


@dataclass(frozen=True)
class JobObjects:
    job: PodJob
    site: Site
    settings: KubernetesSettings

    def _object(self, version: str, kind: str, ending: str = "", **fields: Any) -> KubernetesObject:
        metadata = _set(name=self.job.name + ending, namespace=self.settings.namespace, labels=dict(OURS))
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}

    def indexed_job(self) -> KubernetesObject:
        job, settings = self.job, self.settings
        rules = [
            {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
            {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [STOPPED]}},
            {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [KILLED]}},
        ]
        labels = settings.labels | OURS
        spec = {
            "completionMode": "Indexed",
            "completions": job.nodes,
            "parallelism": job.nodes,
            **_set(suspend=bool(settings.queue)),  # until Kueue admits it
            "backoffLimit": job.requeues,
            "podFailurePolicy": {"rules": rules},
            "podReplacementPolicy": "Failed",  # not while the pod that it replaces is saving
            "successPolicy": {"rules": [{"succeededIndexes": "0"}]},
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "template": {"metadata": _set(labels=labels, annotations=settings.annotations), "spec": self._pod()},
        }
        made = self._object("batch/v1", "Job", spec=spec)
        notes = _set(**{LOG_DIR: job.log_dir and str(job.log_dir), "nemo-rl/comment": job.comment})
        made["metadata"] |= _set(labels=labels | _set(**{QUEUE: settings.queue}), annotations=notes)
        return made

    def owned(self) -> list[KubernetesObject]:
        """The ConfigMaps and the Secret are empty. The Secret is last, and no pod starts without it."""
        pods = {JOB_NAME: self.job.name}
        # The pods must find each other before they are ready, and while they are saving.
        service = {"clusterIP": "None", "selector": pods, "publishNotReadyAddresses": True}
        own = {"podSelector": {"matchLabels": pods}}
        policy = own | {"policyTypes": ["Ingress"], "ingress": [{"from": [own]}]}
        endings = [*self._part_endings(), *["-inputs"] * bool(self.job.inputs)]
        return [
            self._object("v1", "Service", spec=service),
            *[self._object("networking.k8s.io/v1", "NetworkPolicy", spec=policy)] * self.settings.network_policy,
            *(self._object("v1", "ConfigMap", ending, immutable=True) for ending in endings),
            self._object("v1", "Secret", "-token", immutable=True),
        ]

    def _part_endings(self) -> list[str]:
        return [] if self.settings.shared else [f"-snapshot-{number}" for number in range(SNAPSHOT_PARTS)]

    def _pod(self) -> KubernetesObject:
        settings, (volumes, mounts) = self.settings, self._volumes()
        user = dict(zip(("runAsUser", "runAsGroup"), map(int, re.findall(r"\d+", settings.run_as)), strict=False))
        rdma = settings.rdma if self.job.gpus_per_node else {}
        limits = _set(**{settings.gpu_resource: self.job.gpus_per_node}, memory=settings.memory) | rdma
        container = _set(
            name="node",
            image=settings.image,
            command=[word.replace("$", "$$") for word in self._command()],  # or Kubernetes expands $(NAME) and $$
            env=self._variables(),
            envFrom=[{"secretRef": {"name": name}} for name in settings.secrets],
            resources=_set(requests=_set(cpu=settings.cpus), limits=limits),
            securityContext=rdma and {"capabilities": {"add": ["IPC_LOCK"]}},  # RDMA locks memory
            terminationMessagePolicy="FallbackToLogsOnError",
            volumeMounts=mounts,
        )
        return {
            "restartPolicy": "Never",
            "subdomain": self.job.name,
            "terminationGracePeriodSeconds": settings.grace_seconds,
            "enableServiceLinks": False,
            "automountServiceAccountToken": False,  # generated code may run here
        } | _set(
            serviceAccountName=settings.service_account,
            priorityClassName=settings.priority_class,
            securityContext=user,
            nodeSelector=settings.node_selector,
            tolerations=list(settings.tolerations),
            imagePullSecrets=[{"name": name} for name in settings.image_pull_secrets],
            containers=[container],
            volumes=volumes,
        )

    def _variables(self) -> list[KubernetesObject]:
        name = self.job.name
        variables = _set(
            NEMO_RL_RANK=_field(f"metadata.annotations['{RANK}']"),
            NEMO_RL_HEAD={"value": f"{name}-0.{name}"},
            NEMO_RL_HOST=_field("spec.nodeName"),
            NEMO_RL_NODE_NAME={"value": "$(NEMO_RL_HOST)-rank$(NEMO_RL_RANK)"},
            CPUS_PER_WORKER=self.settings.cpus and {"value": str(self.settings.cpus)},
        ) | {TOKEN: {"valueFrom": {"secretKeyRef": {"name": f"{name}-token", "key": TOKEN}}}}
        return [{"name": variable, **source} for variable, source in variables.items()]

    def _command(self) -> list[str]:
        job, code, is_sent = self.job, shlex.quote(str(self.job.snapshots[0])), not self.settings.shared
        options = [f"--logs={job.logs}", f"--job={job.name}", f"--requeues={job.requeues}"]
        options += [f"--report={job.log_dir}"] * bool(is_sent and job.log_dir)
        supervisor = [self.site.python or "python3", "-P", "-m", "nemo_rl.launch.kubernetes.pod", *options]
        lines = [
            "set -eo pipefail",
            f"trap 'exit {STOPPED}' TERM",
            *[f"cat {_PARTS}/* | tar -xz --no-same-owner -C {code}"] * is_sent,
            f"mkdir -p {shlex.quote(str(job.workdir))}",
            f'PYTHONPATH={code}${{PYTHONPATH:+:$PYTHONPATH}} exec {shlex.join(supervisor)} -- "$@"',
        ]
        return ["bash", "-c", "\n".join(lines), "pod", *node_command(job, self.site, job.name, job.logs)]

    def _volumes(self) -> tuple[list[KubernetesObject], list[KubernetesObject]]:
        job, settings = self.job, self.settings
        volumes = {"shm": {"emptyDir": _set(medium="Memory", sizeLimit=settings.shared_memory)}}
        mounts = [{"name": "shm", "mountPath": "/dev/shm"}]
        for number, volume in enumerate(settings.volumes):
            volumes[f"volume-{number}"] = _source(volume)
            mounts.append(_set(name=f"volume-{number}", mountPath=volume.path, readOnly=volume.read_only))
        if not settings.shared:  # the snapshot has the same path as here, so the command's paths hold
            volumes |= {"packed": self._config_maps(self._part_endings()), "snapshot": {"emptyDir": {}}}
            mounts += [{"name": "packed", "mountPath": _PARTS}, {"name": "snapshot", "mountPath": str(job.folder)}]
        for key, inside in input_keys(job.inputs).items():
            volumes["inputs"] = self._config_maps(["-inputs"])
            mounts.append({"name": "inputs", "mountPath": str(inside), "subPath": key})
        return [{"name": name, **source} for name, source in volumes.items()], mounts

    def _config_maps(self, endings: list[str]) -> KubernetesObject:
        return {"projected": {"sources": [{"configMap": {"name": self.job.name + ending}} for ending in endings]}}


def _source(volume: PodVolume) -> KubernetesObject:
    server, _, export = volume.nfs.partition(":")
    return _set(
        persistentVolumeClaim=_set(claimName=volume.claim),
        hostPath=volume.host_path and {"path": volume.host_path, "type": "Directory"},
        nfs=_set(server=server, path=export),
    )
