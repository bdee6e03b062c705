"""The switches that keep Ray, vLLM and the rest from any connection that the recipe did not ask for."""

import os
import secrets
import socket
from pathlib import Path

from nemo_rl.config.schema.cluster import ClusterConfig

NO_REPORTING = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",  # Ray otherwise reports that reporting is off
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
}
# Without these, Ray and vLLM find their own address by connecting to a public DNS server.
NO_ADDRESS_PROBE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
LOOPBACK = NO_ADDRESS_PROBE | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
STAGING = "NEMO_RL_STAGING_DIR"


def joins_a_cluster(cluster: ClusterConfig) -> bool:
    return not cluster.in_process and (cluster.num_nodes > 1 or os.environ.get("RAY_ADDRESS", "local") != "local")


def staging_folder() -> Path | None:
    """A folder on each node's own disk, which is set where the nodes do not see one another's writes."""
    return Path(name) if (name := os.environ.get(STAGING)) else None


def restrict_connections(cluster: ClusterConfig) -> None:
    """Call this first: Ray and the Hub's client read their switches as they are imported."""
    os.environ.update(NO_REPORTING)
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # or Ray copies the project and builds a second environment
    if not joins_a_cluster(cluster):
        os.environ.update(LOOPBACK)
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or Ray writes one into a home folder


def hold_port(address: str) -> socket.socket:
    """Reserves a free port while the socket is open. Only a server that names the port can listen on it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((address, 0))
    return holder


def interface_settings(address: str) -> dict[str, str]:
    """Names Gloo's interface, which would follow the host name. A site's setting wins, and NCCL chooses well alone."""
    import psutil  # not at the top, which every command imports

    names = (name for name, held in psutil.net_if_addrs().items() if any(a.address == address for a in held))
    name = os.environ.get("GLOO_SOCKET_IFNAME") or next(names, None)
    return {"GLOO_SOCKET_IFNAME": name} if name else {}
