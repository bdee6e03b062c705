"""One node's Ray processes in a cluster of several.

`ray start` cannot be kept from finding its address through a public DNS server, so this uses the class behind it.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ray._private import ray_constants
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray._private.node import Node
from ray._private.parameter import RayParams

from nemo_rl.distributed.placement import RANK_LABEL
from nemo_rl.distributed.ray_cluster import new_sessions, scratch_home
from nemo_rl.errors import UserError

_VITAL = ("raylet", "gcs_server")


@dataclass(frozen=True)
class NodeSpec:
    name: str
    rank: int
    address: str
    head: str | None  # host:port, or None on the head itself
    cpus: int
    gpus: int | None  # None: as many as there are
    ports: dict[str, int]  # under RayParams' names; the system chooses the others


@dataclass(frozen=True)
class RayNode:
    _node: Node

    @property
    def cluster_address(self) -> str:
        return str(self._node.gcs_address)

    def dead_process(self) -> str | None:
        return next((name for name, _ in self._node.dead_processes() if name in _VITAL), None)

    def copy_logs(self, destination: Path) -> None:
        with contextlib.suppress(shutil.Error):  # a log that is rotated away meanwhile
            shutil.copytree(self._node.get_logs_dir_path(), destination, symlinks=True, dirs_exist_ok=True)


@contextlib.contextmanager
def running_ray_node(spec: NodeSpec) -> Iterator[RayNode]:
    assert not ray_constants.ENABLE_RAY_CLUSTER, "NO_ADDRESS_PROBE must be set before Ray's import"
    if spec.gpus and (found := NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()) < spec.gpus:
        raise UserError(f"it has {found} GPUs, and the job wants {spec.gpus} a node.")
    # Not under TMPDIR, which may be shared, or too long for the names of Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray-", dir=os.environ.get("RAY_TMPDIR", "/tmp")) as folder:
        parameters = RayParams(
            gcs_address=spec.head,
            node_name=spec.name,
            node_ip_address=spec.address,
            labels={RANK_LABEL: str(spec.rank)},
            num_cpus=spec.cpus,
            num_gpus=spec.gpus,
            temp_dir=folder,
            include_dashboard=False,
            no_monitor=True,
            **{"dashboard_agent_listen_port": 0} | spec.ports,
        )
        with contextlib.nullcontext() if spec.head else scratch_home(Path(folder)), new_sessions():
            node = Node(parameters, head=spec.head is None, shutdown_at_exit=False)
        try:
            yield RayNode(node)
        finally:
            node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
