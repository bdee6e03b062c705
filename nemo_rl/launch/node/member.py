"""What rank 0 and the other nodes share: their settings, their Ray, and how they take signals."""

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.distributed.network import staging_folder
from nemo_rl.distributed.ray_cluster import reaping
from nemo_rl.distributed.ray_node import NodeSpec, RayNode, running_ray_node
from nemo_rl.errors import UserError
from nemo_rl.launch.exits import NODE_LOST

POLL_SECONDS = 0.2
_PORTS = {  # RayParams' name for each variable
    "PORT": "gcs_server_port",
    "DASHBOARD_AGENT_GRPC_PORT": "metrics_agent_port",
    "MIN_WORKER_PORT": "min_worker_port",
    "MAX_WORKER_PORT": "max_worker_port",
    "NODE_MANAGER_PORT": "node_manager_port",
    "OBJECT_MANAGER_PORT": "object_manager_port",
    "RUNTIME_ENV_AGENT_PORT": "runtime_env_agent_port",
    "METRICS_EXPORT_PORT": "metrics_export_port",
    "DASHBOARD_AGENT_LISTEN_PORT": "dashboard_agent_listen_port",
}


@dataclass(frozen=True)
class NodeSettings:
    rank: int
    nodes: int
    name: str
    host: str
    port: int
    gpus: int | None
    cpus: int | None
    start_timeout: int
    command: tuple[str, ...]
    folder: Path
    job: str
    minutes: int | None
    runs: int
    # ray.sub makes the attempt's folder, keeps its clock, and decides what follows. The head's port is in that folder.
    slurm_attempt: Path | None


class AttemptOver(Exception):
    def __init__(self, status: int, error: str = "", is_shown: bool = False) -> None:
        """`is_shown`: this node has printed the error already, as part of the command's output."""
        super().__init__(error)
        self.status, self.is_shown = status, is_shown


def _number(name: str) -> int | None:
    if not (text := os.environ.get(name, "")).isdecimal() and text:
        raise UserError(f"{name}={text} is not a whole number.")
    return int(text) if text else None


class Member:
    def __init__(self, settings: NodeSettings) -> None:
        self.settings, self.was_signalled = settings, False
        self.gives_up_at = time.monotonic() + settings.start_timeout
        self._ray: tuple[RayNode, Path] | None = None
        self._logs_copied_at, self._copies_every = time.monotonic(), _number("RAY_LOG_SYNC_FREQUENCY")
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._note_signal)

    def _note_signal(self, number: int, _: object) -> None:
        self.was_signalled = True
        if self.settings.slurm_attempt:  # Slurm signals Ray's processes too, so nothing could save
            signal.signal(number, signal.SIG_IGN)  # a second one must not cut the cleaning up short
            sys.exit(128 + number)

    @contextlib.contextmanager
    def running_ray(self, address: str, head: str | None, attempt: Path) -> Iterator[RayNode]:
        """Every process that is started inside ends with it."""
        settings = self.settings
        with contextlib.ExitStack() as closing:
            closing.enter_context(reaping())
            try:
                if staging := staging_folder():
                    staging.mkdir(parents=True, exist_ok=True)
                ports = {
                    key: n for name, key in _PORTS.items() if (n := _number(name)) and not (head and name == "PORT")
                }
                cpus = settings.cpus or len(os.sched_getaffinity(0))
                spec = NodeSpec(settings.name, settings.rank, address, head, cpus, settings.gpus, ports)
                ray = closing.enter_context(running_ray_node(spec))
            except Exception as error:  # Ray fails to start in many ways
                status = 2 if isinstance(error, UserError) else NODE_LOST
                raise AttemptOver(status, f"{settings.name} failed: {error}") from None
            self._ray = ray, attempt / "ray" / settings.name
            yield ray

    def ray_fault(self) -> str | None:
        """Called in every wait."""
        if not self._ray:
            return None
        if time.monotonic() - self._logs_copied_at > (self._copies_every or math.inf):
            self.keep_logs(failed=False)
        ray, logs = self._ray
        process = ray.dead_process()
        return process and f"{self.settings.name} failed: Ray's {process} died. Its logs are in {logs}"

    def keep_logs(self, failed: bool) -> None:
        if self._ray and (failed or self._copies_every):
            with contextlib.suppress(OSError):  # only rank 0 is sure to have the folder
                self._ray[0].copy_logs(self._ray[1])
            self._logs_copied_at = time.monotonic()
