"""From a recipe to a policy and engines that are up, and proven to agree."""

from dataclasses import replace
from functools import partial

from nemo_rl.algorithms.guard import Guard
from nemo_rl.algorithms.inputs import stop_tokens_of
from nemo_rl.algorithms.parts import connect
from nemo_rl.algorithms.sharing import DeviceSharing
from nemo_rl.config import Config
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.distributed.network import joins_a_cluster
from nemo_rl.distributed.placement import neighbours, place
from nemo_rl.distributed.preflight import MAX_SECONDS, Preflight
from nemo_rl.distributed.supervisor import Supervisor
from nemo_rl.generation.engine import EngineSpec, Loading
from nemo_rl.generation.group import Engines
from nemo_rl.planning.fp8 import fp8_modules
from nemo_rl.planning.offload import plan_memory
from nemo_rl.planning.plan import Plan
from nemo_rl.policy.pool import Pool, start_pooled_policy
from nemo_rl.policy.shelves import Room
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.server.devices import Devices
from nemo_rl.server.offer import Offer

_ADAPTER_BYTES = 16  # for a parameter: its value, two moments and its gradient


def engine_spec(config: Config, plan: Plan) -> EngineSpec:
    policy, generation, model = config.policy, config.policy.generation, plan.model
    tokenizer = Tokenizer(policy.tokenizer, model.architecture.vocab_size)
    return EngineSpec(
        generation,
        model,
        policy.engine_precision,
        plan.on_gpus,
        policy.generation_batch_size,
        stop_tokens_of(config, model, tokenizer),
        tokenizer.hf,
        Loading(model.lora, fp8_modules(generation, model), generation.vllm_cfg.pow2_weight_scaling_factors),
        may_stop_at_strings=True,
        is_deterministic=policy.megatron_cfg.deterministic_mode,
        cluster=config.cluster,
    )


async def start_workers(
    supervisor: Supervisor, config: Config, plan: Plan, specs: tuple[PolicySpec, EngineSpec], room: Room, offer: Offer
) -> Devices:
    (of_policy, of_engines), policy = specs, config.policy
    placement = await place(config, plan)
    if joins_a_cluster(config.cluster):
        paths = [room.folder, *sorted(set((of_policy.files or {}).values()))]
        env_vars, timeout = policy.megatron_cfg.env_vars or {}, min(supervisor.timeout, MAX_SECONDS)
        preflight = Preflight(paths, [room.folder], [], env_vars, supervisor.log_folder, timeout)
        await preflight.run(placement.policy + placement.engines)

    together = not plan.colocated  # otherwise the two groups take turns with the cores
    peers = neighbours(placement.engines, placement.policy * together)
    start_engines = partial(Engines.start, supervisor, layout=plan.engines, devices=placement.engines, peers=peers)
    peers = neighbours(placement.policy, placement.engines * together)
    start_policy = partial(start_pooled_policy, supervisor, of_policy, room, placement.policy, peers)
    gpu = placement.fullest_gpu
    gpu = replace(gpu, taken=gpu.taken + room.on_device * _ADAPTER_BYTES * plan.model.adapter_parameters)
    sharing = await DeviceSharing.start(start_policy, start_engines, of_engines, plan_memory(config, plan, gpu))

    guard = Guard.of(policy, plan.model.architecture)
    devices = Devices(Pool(sharing.policy), sharing, guard, plan.colocated)
    store = None if plan.colocated else sharing.policy.store
    await devices.start(partial(connect, of_policy, sharing.policy.workers, sharing.engines, store), offer)
    return devices
