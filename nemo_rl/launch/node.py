"""What ray.sub runs on every node: Ray, and on the head the job's command.

The nodes and ray.sub talk through files in the job's log folder:

    head                 the cluster's address
    nodes/<name>.joined  Ray runs on that node
    driver.pid           every node joined, and the command runs
    broken, error        some node cannot go on; the first thing that went wrong
    status               the exit status, upon which every node leaves
    nodes/<name>.sound   that node's Ray lived to the end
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
_PORTS = {
    "PORT": "gcs_server_port",
    "DASHBOARD_AGENT_GRPC_PORT": "metrics_agent_port",
    **{
        f"{name}_PORT": f"{name.lower()}_port"
        for name in (
            "MIN_WORKER",
            "MAX_WORKER",
            "NODE_MANAGER",
            "OBJECT_MANAGER",
            "RUNTIME_ENV_AGENT",
            "METRICS_EXPORT",
            "DASHBOARD_AGENT_LISTEN",
        )
    },
}


def _number(name: str) -> int | None:
    return int(text) if (text := os.environ.get(name)) else None


def _names_in(folder: Path) -> set[str]:
    """Listing sees another node's new file at once, while NFS remembers a failed look-up for up to a minute."""
    return {path.name for path in folder.iterdir()}


class Agent:
    def __init__(self) -> None:
        self._folder, self._nodes = Path(os.environ["NEMO_RL_JOB_DIR"]), os.environ["NEMO_RL_NODES"].split()
        self._name = os.environ["SLURMD_NODENAME"]
        self._rank = self._nodes.index(self._name)
        self._member: RayNode | None = None
        self._synced = time.monotonic()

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
        from nemo_rl.distributed.ray_node import joined

        if self._rank and self._wait_for("head", "broken", "status") != "head":
            return 1
        with joined(self._seat()) as member:
            self._member, status = member, 1
            try:
                self._write(f"nodes/{self._name}.joined", "")
                status = self._follow() if self._rank else self._lead(member.cluster_address)
                self._check_ray()
                self._write(f"nodes/{self._name}.sound", "")
            finally:
                if status or _number("RAY_LOG_SYNC_FREQUENCY"):
                    member.copy_logs(self._folder / "ray" / self._name)
        return status

    def _seat(self) -> "NodeSpec":
        from nemo_rl.distributed.ray_node import NodeSpec

        first, last = os.environ["NEMO_RL_ENDS"].split()
        head = (self._folder / "head").read_text() if self._rank else None
        return NodeSpec(
            self._name,
            self._rank,
            address_towards(first if self._rank else last) if len(self._nodes) > 1 else "127.0.0.1",
            head,
            _number("CPUS_PER_WORKER") or len(os.sched_getaffinity(0)),
            0 if _number("DEDICATED_RAY_HEAD") and not self._rank else _number("GPUS_PER_NODE"),
            {ours: port for name, ours in _PORTS.items() if (port := _number(name)) and not (head and name == "PORT")},
        )

    def _follow(self) -> int:
        self._wait_for("status")
        return int((self._folder / "status").read_text())

    def _lead(self, address: str) -> int:
        self._write("head", address)
        everyone = {f"{name}.joined" for name in self._nodes}
        self._wait(lambda: self._is_broken() or everyone <= _names_in(self._folder / "nodes"))
        status = 1 if self._is_broken() else self._drive(address)
        self._write("status", status)
        return status

    def _drive(self, address: str) -> int:
        command, log = os.environ.get("COMMAND"), self._folder / "ray-driver.log"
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
        """The first of these files that exists, once one does."""
        self._wait(lambda: bool(_names_in(self._folder).intersection(names)))
        return next(name for name in names if (self._folder / name).exists())

    def _wait(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            self._check_ray()
            if self._member and time.monotonic() - self._synced > (_number("RAY_LOG_SYNC_FREQUENCY") or math.inf):
                self._member.copy_logs(self._folder / "ray" / self._name)
                self._synced = time.monotonic()
            time.sleep(_POLL_SECONDS)

    def _check_ray(self) -> None:
        if self._member and (process := self._member.dead_process()):
            raise RunError(f"Ray's {process} died. Its logs are in {self._folder / 'ray' / self._name}")

    def _write(self, name: str, value: object) -> None:
        write_whole(self._folder / name, str(value).encode(), durable=False)


def _leave(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # a second one must not cut the cleaning up short
    sys.exit(128 + number)


if __name__ == "__main__":
    # Before Ray's import. It would start an idle worker for each core.
    os.environ.update(
        NO_REPORTING | NO_ADDRESS_PROBE, RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0"
    )
    signal.signal(signal.SIGTERM, _leave)
    sys.exit(Agent().run())
