"""What leaves a GPU that the policy shares with an engine: the least with which every phase fits."""

import math
from dataclasses import replace

from nemo_rl.config import Config
from nemo_rl.config.schema.generation import EngineOffload
from nemo_rl.planning.critic_memory import with_critic
from nemo_rl.planning.hardware import USABLE, Gpu
from nemo_rl.planning.memory import Memory, Offload, Parts, RankMemory, estimate_memory
from nemo_rl.planning.plan import Plan, policy_ranks_per_node
from nemo_rl.planning.teacher_memory import with_teachers

_POLICY, _ENGINE = "offloaded policy", "offloaded engine"


def plan_memory(config: Config, plan: Plan, gpu: Gpu) -> Memory:
    minimum = with_critic(with_teachers(estimate_memory(config, plan, gpu), config, plan), config, plan)
    if config.offline:
        return replace(minimum, offload=Offload())
    offload = _choose(minimum, config, plan, USABLE * gpu.free / config.cluster.ranks_per_gpu)
    stages = [_under(offload, stage, minimum, plan) for stage in minimum.stages]
    per_node = policy_ranks_per_node(config, plan)
    on_host = {part: per_node * max(stage.host[part] for stage in stages) for part in (_POLICY, _ENGINE)}
    return replace(minimum, stages=stages, node=on_host | minimum.node, offload=offload)


def _choose(minimum: Memory, config: Config, plan: Plan, room: float) -> Offload:
    """`minimum` assumes full offload. An engine drops its cache, and the policy its optimizer, before any weights."""
    asked = config.policy.generation.colocated
    if not (plan.on_gpus and plan.colocated):
        moves = bool(asked.offload_policy)
        return Offload(float(moves), moves, (asked.offload_engine or "everything") if plan.colocated else None)

    def excess(offload: Offload, stage: RankMemory) -> Parts:
        return {
            name: sum(parts.values()) - room for name, parts in _under(offload, stage, minimum, plan).phases.items()
        }

    def fits(engine: EngineOffload) -> bool:
        """The engine has all of its memory as it generates, whatever it gives up."""
        needs = (excess(Offload(1, True, engine), stage) | {"generation": 0} for stage in minimum.stages)
        return all(max(phases.values()) <= 0 for phases in needs)

    levels: tuple[EngineOffload, ...] = ("nothing", "cache", "everything")
    engine = asked.offload_engine or next(filter(fits, levels), levels[-1])
    if asked.offload_policy is not None:
        return Offload(float(asked.offload_policy), asked.offload_policy, engine)
    over = [(excess(Offload(engine=engine), stage), _held(stage)["optimizer"]) for stage in minimum.stages]
    share = max(max(phases["generation"], phases["refit"]) / (state or 1) for phases, state in over)
    weights = any(phases["generation"] > state for phases, state in over)
    return Offload(min(max(math.ceil(share * 100) / 100, 0), 1), weights, engine)


def _held(stage: RankMemory) -> Parts:
    return {part: stage.phases["log-probabilities"][part] for part in ("weights", "optimizer")}


def _under(offload: Offload, stage: RankMemory, minimum: Memory, plan: Plan) -> RankMemory:
    held, engine = _held(stage), minimum.engine.parts
    of_policy = {"weights": held["weights"] * (not offload.weights)}
    of_policy["optimizer"] = held["optimizer"] * (1 - offload.optimizer)
    of_engine: Parts = {"nothing": engine, "cache": engine | {"KV cache": 0}}.get(offload.engine or "", {})
    phases = {name: parts | of_engine for name, parts in stage.phases.items()}
    phases["refit"] |= {"optimizer": of_policy["optimizer"]}
    phases["generation"] = stage.phases["generation"] | of_policy
    keeps_a_base = plan.on_gpus and plan.model.lora and offload.engine == "everything"
    moved = sum(held.values()) - sum(of_policy.values())
    return RankMemory(phases, stage.host | {_POLICY: moved, _ENGINE: engine["engine weights"] * bool(keeps_a_base)})
