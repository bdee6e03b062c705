"""Reserving the cluster's devices. They are numbered node by node, so that neighbouring ranks share a node."""

import asyncio
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.errors import RunError

_RESERVATION_SECONDS = 120


@dataclass(frozen=True)
class Device:
    node_id: str
    address: str
    gpu: str | None  # as CUDA_VISIBLE_DEVICES names it on that node


async def reserve(cluster: ClusterConfig, count: int) -> list[Device]:
    if not cluster.gpus_per_node:
        return [Device(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), None)] * count
    _check_nodes(cluster)
    group = placement_group([{"GPU": cluster.gpus_per_node}] * cluster.num_nodes, strategy="STRICT_SPREAD")
    survey = ray.remote(num_cpus=0, num_gpus=cluster.gpus_per_node)(_devices_here)
    surveys = [
        survey.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle)).remote()
        for bundle in range(cluster.num_nodes)
    ]
    try:
        nodes = await asyncio.wait_for(asyncio.gather(*surveys), _RESERVATION_SECONDS)
    except TimeoutError:
        raise RunError(
            f"The cluster's GPUs were not free within {_RESERVATION_SECONDS} s. Is another job on it?"
        ) from None
    return [Device(*device) for node in sorted(nodes, key=lambda node: node[0][1]) for device in node]


def _devices_here() -> list[tuple[Any, ...]]:
    node = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
    return [(*node, str(gpu)) for gpu in ray.get_gpu_ids()]


def _check_nodes(cluster: ClusterConfig) -> None:
    nodes = [(node["NodeName"], int(node["Resources"].get("GPU", 0))) for node in ray.nodes() if node["Alive"]]
    with_gpus = [node for node in nodes if node[1]]
    for name, gpus in with_gpus or nodes:
        if gpus != cluster.gpus_per_node:
            remedy = f"Set it to {gpus}" + (", or hide some with CUDA_VISIBLE_DEVICES." if gpus else " for CPU ranks.")
            cause = f"The recipe wants {cluster.gpus_per_node} GPUs a node, and {name} has {gpus}."
            raise refuse("cluster.gpus_per_node", cause, remedy)
    if len(with_gpus) < cluster.num_nodes:
        cause = f"The recipe wants {cluster.num_nodes} nodes, and the cluster has {len(with_gpus)} with GPUs."
        raise refuse("cluster.num_nodes", cause, "Add nodes, or lower it.")
