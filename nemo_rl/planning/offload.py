"""What leaves a GPU that the policy shares with an engine: the least with which every phase fits."""

import math
from dataclasses import replace

from nemo_rl.config import Config
from nemo_rl.config.schema.generation import EngineOffload
from nemo_rl.planning.hardware import USABLE, Gpu
from nemo_rl.planning.memory import Memory, Offload, Parts, RankMemory, estimate_memory
from nemo_rl.planning.plan import Plan
from nemo_rl.planning.teacher_memory import with_teachers

_OF_THE_ENGINE = ("generation", "refit")  # the other phases are the policy's


def plan_memory(config: Config, plan: Plan, gpu: Gpu) -> Memory:
    least = with_teachers(estimate_memory(config, plan, gpu), config, plan)
    offload = _choose(least, config, plan, USABLE * gpu.free / config.cluster.ranks_per_gpu)
    stages = [_under(offload, stage, least, plan) for stage in least.stages]
    per_node = config.cluster.ranks_per_node or plan.policy.ranks // config.cluster.num_nodes
    parked = {part: per_node * max(own.host[part] for own in stages) for part in ("parked policy", "parked engine")}
    return replace(least, stages=stages, node=parked | least.node, offload=offload)


def _choose(least: Memory, config: Config, plan: Plan, room: float) -> Offload:
    """`least` has each side alone. A cache is dropped before weights move, and the optimizer moves before them."""
    asked = config.policy.generation.colocated
    if not (plan.on_gpus and plan.colocated):
        engine = asked.offload_engine or "everything"
        return Offload(
            float(bool(asked.offload_policy)), bool(asked.offload_policy), engine if plan.colocated else None
        )

    def excess(offload: Offload, stage: RankMemory, of_the_engine: bool) -> float:
        phases = _under(offload, stage, least, plan).phases.items()
        return max(sum(parts.values()) for name, parts in phases if (name in _OF_THE_ENGINE) == of_the_engine) - room

    def fits(engine: EngineOffload) -> bool:
        return all(excess(Offload(engine=engine), stage, False) <= 0 for stage in least.stages)

    levels: tuple[EngineOffload, ...] = ("nothing", "cache", "everything")
    engine = asked.offload_engine or next((own for own in levels if fits(own)), levels[-1])
    if asked.offload_policy is not None:
        return Offload(float(asked.offload_policy), asked.offload_policy, engine)
    share = max(
        excess(Offload(engine=engine), stage, True) / (_held(stage)["optimizer"] or 1) for stage in least.stages
    )
    return Offload(min(max(math.ceil(share * 100) / 100, 0), 1), share > 1, engine)


def _held(stage: RankMemory) -> Parts:
    return {part: stage.phases["log-probabilities"][part] for part in ("weights", "optimizer")}


def _under(offload: Offload, stage: RankMemory, least: Memory, plan: Plan) -> RankMemory:
    held, engine = _held(stage), least.engine.parts
    of_policy = {"weights": held["weights"] * (not offload.weights)}
    of_policy["optimizer"] = held["optimizer"] * (1 - offload.optimizer)
    of_engine: Parts = {"nothing": engine, "cache": engine | {"KV cache": 0}}.get(offload.engine or "", {})
    phases = {name: parts | of_engine for name, parts in stage.phases.items()}
    phases["refit"] |= {"optimizer": of_policy["optimizer"]}
    phases["generation"] = stage.phases["generation"] | of_policy
    keeps_a_base = plan.on_gpus and plan.model.lora and offload.engine == "everything"
    parked = {"parked policy": sum(held.values()) - sum(of_policy.values())}
    return RankMemory(phases, stage.host | parked | {"parked engine": engine["engine weights"] * bool(keeps_a_base)})
