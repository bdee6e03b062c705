"""Collecting every node's GPU and memory usage in the driver. No step ever waits for the readings."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.logger import LoggerConfig
from nemo_rl.distributed.network import joins_a_cluster
from nemo_rl.tracking.metrics import Metrics
from nemo_rl.tracking.usage import MAX_READINGS, Reading, UsageSampler, usage_metrics

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 10


class NodeMonitor:
    def __init__(self, config: LoggerConfig, cluster: ClusterConfig) -> None:
        self._config, self._cluster = config, cluster
        self._fresh: dict[int, list[Reading]] = {}
        self._newest: dict[int, Reading] = {}
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        """Starts the monitoring, which ends with the event loop."""
        if not self._config.monitor_gpus:
            return
        interval, on_gpus = self._config.gpu_monitoring.collection_interval, self._cluster.gpus_per_node > 0
        if not joins_a_cluster(self._cluster):
            sampler = UsageSampler(interval, on_gpus, in_worker=False)  # one node needs no further process
            polling = self._poll(0, "this node", lambda wait: asyncio.to_thread(sampler.take, wait))
            self._tasks.append(asyncio.create_task(polling))
            self._tasks[0].add_done_callback(lambda _: sampler.stop())
            return
        nodes = [node for node in ray.nodes() if node["Alive"] and (node["Resources"].get("GPU") or not on_gpus)]
        for index, node in enumerate(sorted(nodes, key=lambda node: node["NodeManagerAddress"])):
            on_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            actor = ray.remote(num_cpus=0, scheduling_strategy=on_node)(UsageSampler).remote(interval, on_gpus, True)
            take = partial(lambda actor, wait: actor.take.remote(wait), actor)  # the handle keeps the actor alive
            self._tasks.append(asyncio.create_task(self._poll(index, node["NodeManagerAddress"], take)))

    def take(self) -> Metrics:
        """The metrics of the readings since the last call. A node that has sent none counts with its newest."""
        fresh, self._fresh = self._fresh, {}
        return usage_metrics({node: fresh.get(node, [newest]) for node, newest in sorted(self._newest.items())})

    async def _poll(self, node: int, name: str, take: Callable[[float], Awaitable[tuple[list[Reading], str]]]) -> None:
        reported = ""
        while True:
            try:
                readings, problem = await take(_WAIT_SECONDS)
            except ray.exceptions.RayError as error:
                logger.warning("Monitoring of %s has ended: %s", name, str(error).strip().splitlines()[-1])
                self._newest.pop(node, None)
                return
            if problem and problem != reported:
                logger.warning("Monitoring of %s is incomplete: %s. Training goes on.", name, reported := problem)
            if readings:
                self._fresh[node] = (self._fresh.get(node, []) + readings)[-MAX_READINGS:]
                self._newest[node] = readings[-1]
            elif problem:
                self._newest.pop(node, None)  # or a node that is stuck would look steady
            await asyncio.sleep(self._config.gpu_monitoring.flush_interval)
