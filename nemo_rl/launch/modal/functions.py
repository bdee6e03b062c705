"""What Modal runs in each container."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

import modal

from nemo_rl.launch.exits import RETRIED

_STARTED_AGAIN = "The nodes ended with status {}, so Modal starts them again if it has retries left."


def train(command: Sequence[str], volumes: Sequence[str], nodes: int) -> int:
    """Returns a final exit status. Modal retries a function that raises, and reschedules one that it preempts."""
    rank, head = 0, "127.0.0.1"
    if nodes > 1:
        cluster = modal.Cluster.from_context()
        rank, head = cluster.container_rank(), cluster.container_ips(family="ipv4")[0]
    status = _run(command, volumes, {"NEMO_RL_RANK": str(rank), "NEMO_RL_HEAD": head})
    if status in RETRIED or status < 0:
        raise RuntimeError(_STARTED_AGAIN.format(status))
    return status


def prepare(command: Sequence[str], volumes: Sequence[str]) -> int:
    return _run(command, volumes, {"NEMO_RL_RANK": "0"})


def _run(command: Sequence[str], volumes: Sequence[str], variables: Mapping[str, str]) -> int:
    mounted = [modal.Volume.from_name(name) for name in volumes]
    for volume in mounted:
        volume.reload()  # the container may have started before the last attempt's final commit
    job = {"NEMO_RL_JOB": call} if (call := modal.current_function_call_id()) else {}
    node = subprocess.Popen(command, env={**os.environ, **variables, **job}, start_new_session=True)
    try:
        return node.wait()
    finally:  # preemption and cancelling both arrive as exceptions
        node.send_signal(signal.SIGTERM)
        node.wait()
        for volume in mounted:
            volume.commit()
