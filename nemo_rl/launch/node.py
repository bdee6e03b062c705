"""What ray.sub runs on every node: Ray, and on the head the job's command.

The nodes and ray.sub talk through files in the job's log folder:

    head                 the cluster's address
    nodes/<name>.joined  Ray runs on that node
    driver.pid           every node joined, and the command runs
    broken, error        some node cannot go on; the first thing that went wrong
    status               the exit status, upon which every node exits
    nodes/<name>.alive   that node's Ray lived to the end
"""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_rl.config.secrets import concealed
from nemo_rl.distributed.network import NO_ADDRESS_PROBE, NO_REPORTING, address_towards
from nemo_rl.errors import RunError, UserError
from nemo_rl.files import write_whole
from nemo_rl.tracking.status import note_first_error

if TYPE_CHECKING:
    from nemo_rl.distributed.ray_node import NodeSpec, RayNode

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 40  # for the run to notice a lost node, and to finish a save
_ERROR_LINES = 12
_PORTS = {  # RayParams' name for each of ray.sub's variables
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


def _number(name: str) -> int | None:
    return int(text) if (text := os.environ.get(name)) else None


def _names_in(folder: Path) -> set[str]:
    """Listing sees another node's new file at once, while NFS remembers a failed look-up for up to a minute."""
    return {path.name for path in folder.iterdir()}


class NodeAgent:
    def __init__(self) -> None:
        self._folder = Path(os.environ["NEMO_RL_JOB_DIR"])
        self._nodes = os.environ["NEMO_RL_NODES"].split()
        self._name = os.environ["SLURMD_NODENAME"]
        self._rank = self._nodes.index(self._name)
        self._ray_logs = self._folder / "ray" / self._name
        self._ray: RayNode | None = None
        self._logs_copied_at = time.monotonic()

    def run(self) -> int:
        from nemo_rl.distributed.ray_cluster import reaping

        with reaping():
            try:
                return self._serve()
            except Exception as error:  # this process reports its own death
                traceback.print_exc()
                note_first_error(self._folder, f"{self._name} failed: {error}")
                (self._folder / "broken").touch()
                status = 2 if isinstance(error, UserError) else 1
                if not self._rank:
                    self._write("status", status)
                return status

    def _serve(self) -> int:
        from nemo_rl.distributed.ray_node import running_ray_node

        if self._rank and self._wait_for("head", "broken", "status") != "head":
            return 1
        with running_ray_node(self._node_spec()) as ray_node:
            self._ray = ray_node
            status = 1
            try:
                self._write(f"nodes/{self._name}.joined", "")
                status = self._run_worker() if self._rank else self._run_head(ray_node.cluster_address)
                self._check_ray()
                self._write(f"nodes/{self._name}.alive", "")
            finally:
                if status or _number("RAY_LOG_SYNC_FREQUENCY"):
                    ray_node.copy_logs(self._ray_logs)
        return status

    def _node_spec(self) -> "NodeSpec":
        from nemo_rl.distributed.ray_node import NodeSpec

        first, last = os.environ["NEMO_RL_ENDS"].split()
        head = (self._folder / "head").read_text() if self._rank else None
        return NodeSpec(
            name=self._name,
            rank=self._rank,
            address=address_towards(first if self._rank else last) if len(self._nodes) > 1 else "127.0.0.1",
            head=head,
            cpus=_number("CPUS_PER_WORKER") or len(os.sched_getaffinity(0)),
            gpus=0 if _number("DEDICATED_RAY_HEAD") and not self._rank else _number("GPUS_PER_NODE"),
            ports={key: n for name, key in _PORTS.items() if (n := _number(name)) and not (head and name == "PORT")},
        )

    def _run_worker(self) -> int:
        self._wait_for("status")
        return int((self._folder / "status").read_text())

    def _run_head(self, address: str) -> int:
        self._write("head", address)
        everyone = {f"{name}.joined" for name in self._nodes}
        self._wait(lambda: self._is_broken() or everyone <= _names_in(self._folder / "nodes"))
        status = 1 if self._is_broken() else self._run_driver(address)
        self._write("status", status)
        return status

    def _run_driver(self, address: str) -> int:
        command = os.environ.get("COMMAND")
        log = self._folder / "ray-driver.log"
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        with log.open("ab") as file:
            driver = subprocess.Popen(
                ["bash", "-c", command] if command else ["sleep", "infinity"],
                env=os.environ | {"RAY_ADDRESS": address, "PATH": path},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        self._write("driver.pid", driver.pid)
        self._wait(lambda: driver.poll() is not None or self._is_broken())
        with contextlib.suppress(subprocess.TimeoutExpired):
            driver.wait(_GRACE_SECONDS if command else 0)
        if driver.returncode:
            lines = log.read_text(errors="replace").splitlines()[-_ERROR_LINES:]
            tail = "".join(f"\n  | {concealed(line)[:300]}" for line in lines)
            note_first_error(self._folder, f"The command ended with status {driver.returncode}. Its log is {log}{tail}")
        status = 1 if driver.returncode is None else driver.returncode
        return 128 - status if status < 0 else status or int(self._is_broken())

    def _is_broken(self) -> bool:
        return "broken" in _names_in(self._folder)

    def _wait_for(self, *names: str) -> str:
        """Waits until one of these files exists, and returns the first that does."""
        self._wait(lambda: bool(_names_in(self._folder).intersection(names)))
        return next(name for name in names if (self._folder / name).exists())

    def _wait(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            self._check_ray()
            if self._ray and time.monotonic() - self._logs_copied_at > (_number("RAY_LOG_SYNC_FREQUENCY") or math.inf):
                self._ray.copy_logs(self._ray_logs)
                self._logs_copied_at = time.monotonic()
            time.sleep(_POLL_SECONDS)

    def _check_ray(self) -> None:
        if self._ray and (process := self._ray.dead_process()):
            raise RunError(f"Ray's {process} died. Its logs are in {self._ray_logs}")

    def _write(self, name: str, value: object) -> None:
        write_whole(self._folder / name, str(value).encode(), durable=False)


def _exit_on_signal(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # a second one must not cut the cleaning up short
    sys.exit(128 + number)


if __name__ == "__main__":
    # These must be set before Ray's import. Prestarting would leave an idle worker for each core.
    os.environ.update(
        NO_REPORTING | NO_ADDRESS_PROBE, RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0"
    )
    signal.signal(signal.SIGTERM, _exit_on_signal)
    sys.exit(NodeAgent().run())
