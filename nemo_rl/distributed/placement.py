"""Reserving the cluster's devices. They are numbered node by node, so that neighbouring ranks share a node."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.errors import RunError
from nemo_rl.planning.hardware import GPUS, Gpu, gpu_here
from nemo_rl.planning.plan import Plan

RANK_LABEL = "nemo-rl/rank"  # a node's index in its Slurm allocation, whose order follows the network's
_RESERVATION_SECONDS = 120


@dataclass(frozen=True)
class Device:
    node_id: str
    node: str  # its name
    address: str
    gpu: str | None = None  # as CUDA_VISIBLE_DEVICES names it on that node
    share: int | None = None  # which of the GPU's ranks this is, if it has several
    card: Gpu | None = None  # as it was before the run

    @property
    def host(self) -> str:
        """NCCL refuses two ranks on one GPU of one host, so a node poses as a host for each rank of a GPU."""
        return self.node_id if self.share is None else f"{self.node_id}-{self.share}"


@dataclass(frozen=True)
class Placement:
    policy: list[Device]
    engines: list[Device]

    @property
    def fullest_gpu(self) -> Gpu:
        """A GPU that does not report its memory is taken to have none free, so that everything is offloaded."""
        unknown = replace(GPUS["H100"], taken=GPUS["H100"].memory)
        return min((device.card or unknown for device in self.policy + self.engines), key=lambda gpu: gpu.free)


async def place(config: Config, plan: Plan) -> Placement:
    if plan.on_gpus:
        devices = await reserve(config.cluster, plan.devices)
        return Placement(devices[: plan.policy.ranks], devices[len(devices) - plan.engines.ranks :])
    nodes = _cpu_nodes(config.cluster)
    split = len(nodes) - (config.policy.generation.colocated.resources.num_nodes or 0)
    return Placement(_spread(plan.policy.ranks, nodes[:split]), _spread(plan.engines.ranks, nodes[split:] or nodes))


async def reserve(cluster: ClusterConfig, count: int) -> list[Device]:
    """Every GPU of the recipe's nodes, once for each of its ranks, or `count` CPU ranks over them."""
    if not cluster.gpus_per_node:
        return _spread(count, _cpu_nodes(cluster))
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
        cause = f"The cluster's GPUs were not free within {_RESERVATION_SECONDS} s."
        raise RunError(f"{cause} Is another job on it?") from None
    gpus, shares = dict(nodes), range(cluster.ranks_per_gpu) if cluster.ranks_per_gpu > 1 else [None]
    return [
        replace(node, gpu=gpu, share=share, card=card)
        for node in _nodes()
        for share in shares
        for gpu, card in gpus.get(node.node_id, {}).items()
    ]


def _devices_here() -> tuple[str, dict[str, Gpu | None]]:
    return ray.get_runtime_context().get_node_id(), {gpu: gpu_here(gpu) for gpu in map(str, ray.get_gpu_ids())}


def _nodes() -> list[Device]:
    alive = [node for node in ray.nodes() if node["Alive"]]
    alive.sort(key=lambda node: (int(node["Labels"].get(RANK_LABEL, 0)), node["NodeManagerAddress"]))
    return [Device(node["NodeID"], node["NodeName"], node["NodeManagerAddress"]) for node in alive]


def _cpu_nodes(cluster: ClusterConfig) -> list[Device]:
    """The cluster's last nodes, so that a spare head node stays free."""
    if cluster.in_process:
        return [Device("driver", "this machine", "127.0.0.1")]
    if len(nodes := _nodes()) < cluster.num_nodes:
        cause = f"The recipe wants {cluster.num_nodes} nodes, and the cluster has {len(nodes)}."
        raise refuse("cluster.num_nodes", cause, "Add nodes, or lower it.")
    return nodes[-cluster.num_nodes :]


def _spread(count: int, nodes: list[Device]) -> list[Device]:
    return [nodes[rank * len(nodes) // count] for rank in range(count)]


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


def workers_on_node(devices: list[Device], busy_too: Sequence[Device] = ()) -> int:
    """How many workers share the cores of the first device's node."""
    return sum(device.node_id == devices[0].node_id for device in (*devices, *busy_too))
