"""The switches that keep Ray, vLLM and the rest from any connection that the recipe did not ask for."""

import os
import secrets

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
LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def joins_a_cluster(cluster: ClusterConfig) -> bool:
    return cluster.num_nodes > 1 or os.environ.get("RAY_ADDRESS", "local") != "local"


def restrict_connections(cluster: ClusterConfig) -> None:
    """Call this first: Ray and the Hub's client read their switches as they are imported."""
    os.environ.update(NO_REPORTING)
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # or Ray copies the project and builds a second environment
    if not joins_a_cluster(cluster):
        os.environ.update(LOOPBACK)
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or Ray writes one into a home folder
