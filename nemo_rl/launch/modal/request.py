"""Everything that is sent to Modal for a job, as plain values."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.launch.job import Job
from nemo_rl.launch.modal.settings import ModalSettings
from nemo_rl.launch.node_command import node_command
from nemo_rl.launch.site import Site

MAX_MINUTES = 23 * 60 + 30
_SPARE_MINUTES = 30  # for the nodes to meet and to end. With these, a function may run for Modal's limit of a day.
JOBS = "jobs"  # the folder of the attempts' logs, in the working folder


@dataclass(frozen=True)
class ModalRequest:
    app: str
    environment: str | None
    image: dict[str, str]
    snapshot: str  # this folder is added to the image under the same path, without its links
    volumes: dict[str, str]
    secrets: tuple[str, ...]  # by name. One more is made at submission, with a new RAY_AUTH_TOKEN.
    function: str
    options: dict[str, Any]  # of App.function
    clustered: dict[str, Any] | None  # the arguments of modal.clustered
    arguments: dict[str, Any]


def request_for(job: Job, site: Site, settings: ModalSettings, function: str) -> ModalRequest:
    image = settings.model_dump(include={"image", "registry_secret"}, exclude_none=True)
    options = {
        "gpu": f"{settings.gpu}:{job.gpus_per_node}" if job.gpus_per_node else None,
        "cpu": settings.cpus,
        "memory": settings.memory_gib and settings.memory_gib << 10,
        "ephemeral_disk": settings.disk_gib and settings.disk_gib << 10,
        "cloud": settings.cloud,
        "region": settings.region,
        "timeout": 60 * (job.minutes + _SPARE_MINUTES),
        "retries": job.runs - 1 + job.requeues,
        "single_use_containers": True,
    }
    arguments = {
        "command": node_command(job, site, None, settings.workdir / JOBS),
        "volumes": [*settings.volumes.values()],
    }
    return ModalRequest(
        app=re.sub(r"[^\w.-]+", "-", job.name, flags=re.ASCII)[-63:],
        environment=settings.environment,
        image={"dockerfile": str(Path(settings.dockerfile).expanduser().absolute())} if settings.dockerfile else image,
        snapshot=str(job.folder),
        volumes=settings.volumes,
        secrets=settings.secrets,
        function=function,
        options={name: value for name, value in options.items() if value},
        clustered={"size": job.nodes, "rdma": settings.rdma} if job.nodes > 1 else None,
        arguments=arguments | ({"nodes": job.nodes} if function == "train" else {}),
    )
