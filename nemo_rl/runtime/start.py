"""Starting the workers: the policy with its engines, or engines alone with stored weights."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field, replace
from pathlib import Path

from nemo_rl.config import Config
from nemo_rl.distributed.network import joins_a_cluster
from nemo_rl.distributed.placement import Device, Placement, place, reserve, workers_on_node
from nemo_rl.distributed.preflight import MAX_SECONDS, Preflight
from nemo_rl.distributed.ray_cluster import ray_cluster
from nemo_rl.distributed.supervisor import Supervisor
from nemo_rl.distributed.workers import RemoteWorker, call_all
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.generation.group import Engines
from nemo_rl.planning.engine_memory import engine_memory
from nemo_rl.planning.offload import plan_memory
from nemo_rl.planning.plan import Plan, devices_of
from nemo_rl.planning.reward_models import beside_reward_models, plan_reward_models
from nemo_rl.policy.critic.spec import ActorCriticSpec
from nemo_rl.policy.group import Policy, start_ranks
from nemo_rl.policy.lora.store import StoreCapacity
from nemo_rl.policy.reward_worker import RewardWorker
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.policy.stored_weights import StoredWeights
from nemo_rl.refit.coordinator import WeightTransfer
from nemo_rl.runtime.refit import connect
from nemo_rl.runtime.reward_ranks import RewardRanks
from nemo_rl.runtime.worker_groups import WorkerGroups
from nemo_rl.tracking.phases import in_phase, phase

logger = logging.getLogger(__name__)

_ADAPTER_BYTES = 16  # for a parameter: its value, two moments and its gradient
_LOADING = "loading the weights into the engines"


@dataclass
class StandaloneEngines:
    """Engines without a policy, whose weights are read from disk."""

    engines: Engines
    _readers: Sequence[RemoteWorker[StoredWeights]]
    _transfer: WeightTransfer
    _version: int = 0

    async def load(self, checkpoint: Path | None) -> None:
        """Replaces the weights by those in a checkpoint's folder of tensors, or by the starting weights."""
        self._version += 1
        with phase(_LOADING):
            await call_all(self._readers, StoredWeights.read_from, checkpoint)
            await self._transfer.send(self._version)
            await self.engines.wake()


@dataclass
class Runtime:
    config: Config
    plan: Plan
    supervisor: Supervisor
    closing: AsyncExitStack = field(default_factory=AsyncExitStack)  # for what must end while the event loop runs
    _reward_devices: Sequence[Device] = field(default=(), init=False)  # the policy's, also in a run without it

    async def reserve_devices(
        self, spec: PolicySpec, folders: Sequence[Path], files: Sequence[Path], functions: Sequence[str] = ()
    ) -> Placement:
        """On a cluster, every node must first show that it can write `folders`, read `files` and import `functions`."""
        placement = await place(self.config, self.plan)
        if joins_a_cluster(self.config.cluster):
            critics = [spec.critic] if isinstance(spec, ActorCriticSpec) else []
            models = (spec, *critics, *(spec.distillation.teachers if spec.distillation else ()))
            weights = sorted({file for model in models for file in (model.files or {}).values()})
            paths = [*files, *weights, *filter(None, [spec.adapter_file])]
            env_vars = self.config.policy.megatron_cfg.env_vars or {}
            timeout = min(self.supervisor.timeout, MAX_SECONDS)
            preflight = Preflight(paths, folders, functions, env_vars, self.supervisor.log_folder, timeout)
            await in_phase("checking the nodes", preflight.run(placement.policy + placement.engines))
        return placement

    async def start(
        self, placement: Placement, policy: PolicySpec, engine: EngineSpec | None, pool: StoreCapacity | None = None
    ) -> WorkerGroups:
        """A run that trains on dumps has no `engine`. The server has a `pool` of adapters."""
        self._reward_devices = placement.policy
        # Groups that take turns each get all of a node's cores.
        overlap = engine is not None and (not self.plan.colocated if pool else engine.asynchrony.max_age > 0)
        peers = workers_on_node(placement.policy, placement.engines * overlap)

        async def start_policy() -> Policy:
            with phase("loading the policy"):
                return await Policy.start(self.supervisor, policy, placement.policy, peers, pool)

        if engine is None:
            return WorkerGroups(await start_policy(), Engines([]))

        adapters = pool.on_device * _ADAPTER_BYTES * self.plan.model.adapter_parameters if pool else 0
        gpu = replace(placement.fullest_gpu, taken=placement.fullest_gpu.taken + adapters)
        gpu = beside_reward_models(gpu, self.config, [] if pool else plan_reward_models(self.config))
        memory = plan_memory(self.config, self.plan, gpu)
        offload, limits = memory.offload, memory.engine.limits if engine.on_gpus else None
        engine = replace(engine, limits=limits, offload=offload.engine)
        engine_peers = workers_on_node(placement.engines, placement.policy * overlap)
        engines = asyncio.ensure_future(self._start_engines(engine, placement.engines, engine_peers))
        if engine.on_gpus and offload.engine:
            logger.info("Sharing the GPUs: %s.", offload.summary())
            if offload.policy_frees_memory or (limits and not limits.cache_bytes):  # vLLM then measures the free memory
                await (await engines).make_room()
        return WorkerGroups(*await asyncio.gather(start_policy(), engines), offload)

    async def _start_engines(self, engine: EngineSpec, devices: Sequence[Device], peers: int) -> Engines:
        with phase("starting the engines"):
            return await Engines.start(self.supervisor, engine, self.plan.engines, devices, peers)

    async def start_engines(self, engine: EngineSpec, policy: PolicySpec, checkpoint: Path | None) -> StandaloneEngines:
        """Engines with the policy's starting weights, or with those in a checkpoint's folder of tensors."""
        config, plan = self.config, self.plan
        reserved, ranks = await reserve(config.cluster, plan.devices), devices_of(config)[0]
        self._reward_devices = reserved[:ranks] if plan.on_gpus else await reserve(config.cluster, ranks)
        devices = reserved[-plan.engines.ranks :]
        peers = workers_on_node(devices)
        limits = engine_memory(config, plan.model, Placement([], devices).fullest_gpu).limits if plan.on_gpus else None
        engines = await self._start_engines(replace(engine, limits=limits), devices, peers)
        weights = (policy, checkpoint)
        with phase(_LOADING):
            readers, _ = await start_ranks(self.supervisor, "weight reader", StoredWeights, weights, devices, peers, {})
            transfer = await connect(policy, readers, engines, store=None)
            await transfer.send(version=0)
            await engines.wake()
        return StandaloneEngines(engines, readers, transfer)

    async def start_reward_model(self, spec: PolicySpec, number: int) -> RewardRanks:
        """It follows `start` or `start_engines`, which have reserved the devices."""
        devices, env_vars = self._reward_devices, spec.config.megatron_cfg.env_vars or {}
        title = f"reward model {number}"
        arguments, peers = (spec, self.config.cluster.in_process), workers_on_node(list(devices))
        with phase(f"loading {title}"):
            workers, _ = await start_ranks(
                self.supervisor, f"{title} rank", RewardWorker, arguments, devices, peers, env_vars
            )
        return RewardRanks(workers, spec)


def run[Result](config: Config, plan: Plan, logs: Path, work: Callable[[Runtime], Awaitable[Result]]) -> Result:
    """Runs `work` on Ray, or in this process, and leaves no worker behind."""

    async def work_and_close() -> Result:
        runtime = Runtime(config, plan, supervisor)
        async with aclosing(runtime.closing):
            return await work(runtime)

    with ray_cluster(config.cluster):
        supervisor = Supervisor(logs / "workers", config.cluster)
        return supervisor.run(work_and_close)
